// file_kinds NAME: uses files in each way, one of them opened before the gate and called NAME.
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "stage.h"

enum { MAPPED_BYTES = 32 << 20 };
static char block[1 << 16];

int main(int count, char **words) {
    require(count == 2, "a name is given");
    const int early = open(words[1], O_RDWR | O_CREAT, 0600), large = open("mapped.bin", O_RDWR | O_CREAT, 0600);
    require(ftruncate(large, MAPPED_BYTES) == 0, "the file grows");
    mkdir("parts", 0700);
    gate("start", 0);
    for (int i = 0; i < 700; i++)
        require(write(early, block, 100) == 100, "a write"); // @posix
    for (int i = 0; i < 30; i++)
        require(pread(early, block, 5000, 0) == 5000, "a read");
    fsync(early);

    FILE *text = fopen("text.txt", "w");
    for (int i = 0; i < 50; i++) {
        fputs("0123456789", text);
        fflush(text); // @stdio
    }
    fclose(text);

    for (int i = 0; i < 40; i++) {
        char name[32];
        sprintf(name, "parts/step%d.h5", i);
        const int part = creat(name, 0600);
        require(write(part, block, sizeof block) > 0, "a write");
        close(part);
    }

    volatile char *mapped = mmap(NULL, MAPPED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, large, 0);
    for (double end = now() + 0.5; now() < end; madvise((void *)mapped, MAPPED_BYTES, MADV_DONTNEED))
        for (long i = 0; i < MAPPED_BYTES; i += 4096)
            mapped[i] = 1; // @mapping
    gate("stop", 0);
    return 0;
}
