// Says what a program without MPI could notice of a preloaded library.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>

extern int MPI_Init(int *, char ***) __attribute__((weak));

int main(void) {
    int error = errno, descriptors = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder))
        descriptors++;
    closedir(folder);
    printf("errno %d, %d descriptors, loader's error %d\n", error, descriptors, dlerror() != NULL);
    printf("weak %d, by name %d\n", MPI_Init != NULL, dlsym(RTLD_DEFAULT, "PMPI_Send") != NULL);
    printf("loads %d\n", dlopen("libm.so.6", RTLD_NOW) != NULL);
    return 0;
}
