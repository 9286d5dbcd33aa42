/* A hash table of what the process owns, by kind and key. Only an attached process may use it. */
#include <pthread.h>
#include <stdlib.h>

#include "alloc/alloc.h"
#include "threads/threads.h"

#define BUCKET_BITS 14

struct node {
    struct resource resource;
    struct node *next;
};

static struct node *buckets[1 << BUCKET_BITS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static struct node **bucket_of(word key) {
    return &buckets[(key * 0x9e3779b97f4a7c15ull) >> (64 - BUCKET_BITS)];
}

static struct node **link_to(enum resource_kind kind, word key) {
    struct node **link = bucket_of(key);
    while (*link && ((*link)->resource.kind != kind || (*link)->resource.key != key)) link = &(*link)->next;
    return link;
}

static void unlink_node(struct node **link) {
    struct node *node = *link;
    *link = node->next;
    free(node);
}

/* Returns false if there is no host memory for the entry. NVML's figure then covers the allocation. */
bool table_add(struct resource resource) {
    struct node *node = malloc(sizeof *node);
    if (!node) return false;
    resource.references = 1;
    if (resource.bytes && !resource.thread) resource.thread = threads_self();
    pthread_mutex_lock(&mutex);
    struct node **bucket = bucket_of(resource.key);
    *node = (struct node){resource, *bucket};
    *bucket = node;
    pthread_mutex_unlock(&mutex);
    return true;
}

bool table_find(enum resource_kind kind, word key, struct resource *found) {
    pthread_mutex_lock(&mutex);
    struct node *node = *link_to(kind, key);
    if (node) *found = node->resource;
    pthread_mutex_unlock(&mutex);
    return node != NULL;
}

bool table_retain(enum resource_kind kind, word key) {
    pthread_mutex_lock(&mutex);
    struct node *node = *link_to(kind, key);
    if (node) node->resource.references++;
    pthread_mutex_unlock(&mutex);
    return node != NULL;
}

/* Drops one reference. If it was the last, returns true and copies the entry to `taken`. */
bool table_take(enum resource_kind kind, word key, struct resource *taken) {
    pthread_mutex_lock(&mutex);
    struct node **link = link_to(kind, key);
    bool last = *link && --(*link)->resource.references == 0;
    if (last) {
        *taken = (*link)->resource;
        unlink_node(link);
    }
    pthread_mutex_unlock(&mutex);
    return last;
}

size_t table_list(enum resource_kind kind, int gpu, word keys[], size_t most) {
    size_t count = 0;
    pthread_mutex_lock(&mutex);
    for (size_t index = 0; index < 1 << BUCKET_BITS; index++)
        for (struct node *node = buckets[index]; node && count < most; node = node->next)
            if (node->resource.kind == kind && node->resource.gpu == gpu) keys[count++] = node->resource.key;
    pthread_mutex_unlock(&mutex);
    return count;
}

void table_drop_context(void *context, void (*each)(const struct resource *)) {
    pthread_mutex_lock(&mutex);
    for (size_t index = 0; index < 1 << BUCKET_BITS; index++) {
        for (struct node **link = &buckets[index]; *link;) {
            if ((*link)->resource.context != context) {
                link = &(*link)->next;
                continue;
            }
            each(&(*link)->resource);
            unlink_node(link);
        }
    }
    pthread_mutex_unlock(&mutex);
}
