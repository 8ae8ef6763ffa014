// A child process answers one request slowly, over a TCP connection that is closed before the end.
#include <arpa/inet.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stage.h"

static char buffer[300000];

int main(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    const int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    require(bind(server, (void *)&address, length) == 0 && listen(server, 1) == 0, "it listens");
    getsockname(server, (void *)&address, &length);
    if (fork() == 0) {
        const int peer = accept(server, NULL, NULL);
        recv(peer, buffer, 1234, MSG_WAITALL);
        usleep(300000);
        return send(peer, buffer, sizeof buffer, 0) < 0;
    }
    gate("start", 0);
    require(connect(client, (void *)&address, length) == 0 && write(client, buffer, 1234) == 1234, "it asks");
    const double start = now();
    while (read(client, buffer, sizeof buffer) > 0) {
    }
    note("blocked_s", now() - start, 0);
    close(client);
    wait(NULL);
    return 0;
}
