/* What the process owns, by kind and key. Only an attached process may come here. */
#include <pthread.h>
#include <stdlib.h>

#include "shim.h"

#define BUCKET_BITS 14

struct node {
    struct record record;
    struct node *next;
};

static struct node *buckets[1 << BUCKET_BITS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static struct node **bucket_of(word key) {
    return &buckets[(key * 0x9e3779b97f4a7c15ull) >> (64 - BUCKET_BITS)];
}

static struct node **link_to(enum record_kind kind, word key) {
    struct node **link = bucket_of(key);
    while (*link && ((*link)->record.kind != kind || (*link)->record.key != key)) link = &(*link)->next;
    return link;
}

static void unlink_node(struct node **link) {
    struct node *node = *link;
    *link = node->next;
    free(node);
}

/* With no host memory for it the record is lost, and NVML's figure stands in. */
bool records_add(struct record record) {
    struct node *node = malloc(sizeof *node);
    if (!node) return false;
    record.references = 1;
    pthread_mutex_lock(&mutex);
    struct node **bucket = bucket_of(record.key);
    *node = (struct node){record, *bucket};
    *bucket = node;
    pthread_mutex_unlock(&mutex);
    return true;
}

bool records_find(enum record_kind kind, word key, struct record *found) {
    pthread_mutex_lock(&mutex);
    struct node *node = *link_to(kind, key);
    if (node) *found = node->record;
    pthread_mutex_unlock(&mutex);
    return node != NULL;
}

bool records_retain(enum record_kind kind, word key) {
    pthread_mutex_lock(&mutex);
    struct node *node = *link_to(kind, key);
    if (node) node->record.references++;
    pthread_mutex_unlock(&mutex);
    return node != NULL;
}

/* Drops one reference. True, with the record, if it was the last. */
bool records_take(enum record_kind kind, word key, struct record *taken) {
    pthread_mutex_lock(&mutex);
    struct node **link = link_to(kind, key);
    bool last = *link && --(*link)->record.references == 0;
    if (last) {
        *taken = (*link)->record;
        unlink_node(link);
    }
    pthread_mutex_unlock(&mutex);
    return last;
}

size_t records_list(enum record_kind kind, int gpu, word keys[], size_t most) {
    size_t count = 0;
    pthread_mutex_lock(&mutex);
    for (size_t index = 0; index < 1 << BUCKET_BITS; index++)
        for (struct node *node = buckets[index]; node && count < most; node = node->next)
            if (node->record.kind == kind && node->record.gpu == gpu) keys[count++] = node->record.key;
    pthread_mutex_unlock(&mutex);
    return count;
}

void records_drop_context(void *context, void (*each)(const struct record *)) {
    pthread_mutex_lock(&mutex);
    for (size_t index = 0; index < 1 << BUCKET_BITS; index++) {
        for (struct node **link = &buckets[index]; *link;) {
            if ((*link)->record.context != context) {
                link = &(*link)->next;
                continue;
            }
            each(&(*link)->record);
            unlink_node(link);
        }
    }
    pthread_mutex_unlock(&mutex);
}
