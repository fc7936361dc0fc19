/* Fatal errors, time and allocation. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdnoreturn.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Calls a libfabric function. On failure prints `error call=NAME errno=N` and exits 1. */
#define MUST(function, ...) must(#function, function(__VA_ARGS__))
long must(const char *call, long result);

#define EXPECT(condition) \
    ((condition) ? (void)0 : die("%s:%d: expected %s", __FILE__, __LINE__, #condition))

/* Prints a line on stderr and exits 1. */
noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Zeroed memory; never null. */
void *allocate(size_t size);
void *duplicate(const void *data, size_t size);

uint64_t parse_number(const char *text);

/* Monotonic time. */
double now_ms(void);
void sleep_ms(double ms);
