/* What a distributed launcher, such as torchrun or mpirun, tells the processes that it starts. */
#pragma once
#include <stdlib.h>

#include "os/os.h"

/* Returns their number as text, or NULL. The variables are those of _governor/queue/programs.py. */
static inline const char *ranks_on_this_node(void) {
    static const char *const names[] = {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
                                        "WORLD_SIZE"};
    const char *count = NULL;
    for (size_t index = 0; !(count && *count) && index < COUNT(names); index++) count = getenv(names[index]);
    return count;
}
