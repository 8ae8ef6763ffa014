// plugins_host SECONDS LIBRARY...: loads copies of plugin.c, and after the gate `start` runs each for so long.
#include <dlfcn.h>
#include <stdlib.h>

#include "stage.h"

int main(int argc, char **argv) {
    void (*runs[argc])(double);
    for (int i = 2; i < argc; i++) {
        void *plugin = dlopen(argv[i], RTLD_NOW);
        require(plugin != NULL, "the plugin loads");
        runs[i] = dlsym(plugin, "run");
    }
    gate("start", 0);
    for (int i = 2; i < argc; i++)
        runs[i](atof(argv[1]));
    return 0;
}
