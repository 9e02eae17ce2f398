/* For native task bodies that take an array in place, whatever its strides. */
#ifndef STARLOOM_H
#define STARLOOM_H

#include <stdint.h>

#define SL_MAX_DIMS 8

typedef struct sl_array {
    void* data; /* the element at index 0, 0, ... */
    int64_t itemsize;
    int64_t ndim;
    int64_t shape[SL_MAX_DIMS];
    int64_t strides[SL_MAX_DIMS]; /* in bytes; may be negative or zero */
} sl_array;

#endif
