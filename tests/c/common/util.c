#include "util.h"

#include <ctype.h>
#include <errno.h>
#include <rdma/fi_errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

long must(const char *call, long result)
{
    if (result >= 0)
        return result;
    printf("error call=%s errno=%ld\n", call, -result);
    die("%s: %s", call, fi_strerror((int)-result));
}

void die(const char *format, ...)
{
    va_list arguments;

    fflush(stdout);
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    exit(EXIT_FAILURE);
}

void *allocate(size_t size)
{
    void *memory = calloc(1, size ? size : 1);

    if (!memory)
        die("can't allocate %zu bytes", size);
    return memory;
}

void *duplicate(const void *data, size_t size)
{
    return memcpy(allocate(size), data, size);
}

uint64_t parse_number(const char *text)
{
    char *end;

    errno = 0;
    uint64_t value = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)*text) || *end || errno)
        die("not a number: '%s'", text);
    return value;
}

double now_ms(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

void sleep_ms(double ms)
{
    if (ms <= 0)
        return;

    int64_t ns = (int64_t)(ms * 1e6);
    struct timespec left = {.tv_sec = ns / 1000000000, .tv_nsec = ns % 1000000000};
    while (nanosleep(&left, &left) && errno == EINTR)
        continue;
}
