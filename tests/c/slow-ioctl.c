/*
 * Preloaded, this pauses a process before it asks how much a socket still holds, as a busy host's
 * scheduler may. The peer then has time to empty the socket.
 */
#define _GNU_SOURCE
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;

    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (request == TIOCOUTQ)
        usleep(50000);
    return (int)syscall(SYS_ioctl, fd, request, argument);
}
