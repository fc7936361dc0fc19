#include "peer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct bytes hex_decode(char *text)
{
    if (strcmp(text, "-") == 0)
        return (struct bytes){0};

    size_t digits = strlen(text);
    if (digits % 2 || strspn(text, "0123456789abcdefABCDEF") != digits)
        die("not hexadecimal bytes: '%s'", text);

    struct bytes bytes = {(uint8_t *)text, digits / 2};
    for (size_t i = 0; i < bytes.size; i++) {
        char pair[] = {text[2 * i], text[2 * i + 1], '\0'};
        bytes.data[i] = (uint8_t)strtoul(pair, NULL, 16);
    }
    return bytes;
}

void hex_print(const uint8_t *data, size_t size)
{
    for (size_t i = 0; i < size; i++)
        printf("%02x", data[i]);
}
