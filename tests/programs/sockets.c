// A child process answers one request slowly, over a TCP connection that is closed before the end.
// With `whole`, the child closes during the one call that takes the answer. With `late`, the end is
// peeked at and read in pieces after the child has closed.
#include <arpa/inet.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stage.h"

enum { ANSWER = 300000 };
static char buffer[ANSWER + 1];

int main(int argc, char **argv) {
    const int is_whole = argc > 1 && strcmp(argv[1], "whole") == 0, is_late = argc > 1 && !is_whole;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    const int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    require(bind(server, (void *)&address, length) == 0 && listen(server, 1) == 0, "it listens");
    getsockname(server, (void *)&address, &length);
    if (fork() == 0) {
        const int peer = accept(server, NULL, NULL);
        recv(peer, buffer, 1234, MSG_WAITALL);
        usleep(300000);
        require(send(peer, buffer, ANSWER, 0) == ANSWER, "it answers");
        if (is_whole)
            usleep(100000);
        return 0;
    }
    gate("start", 0);
    require(connect(client, (void *)&address, length) == 0 && write(client, buffer, 1234) == 1234, "it asks");
    const double start = now();
    if (is_whole)
        require(recv(client, buffer, sizeof buffer, MSG_WAITALL) == ANSWER, "the answer comes whole");
    if (is_late)
        require(recv(client, buffer, ANSWER - 1000, MSG_WAITALL) > 0, "most of the answer comes");
    while (!is_late && read(client, buffer, sizeof buffer) > 0) {
    }
    note("blocked_s", now() - start, 0);
    if (is_late) {
        usleep(100000);
        require(recv(client, buffer, 100, MSG_PEEK) == 100, "the rest waits");
        while (recv(client, buffer, 600, 0) > 0) {
        }
    }
    close(client);
    wait(NULL);
    return 0;
}
