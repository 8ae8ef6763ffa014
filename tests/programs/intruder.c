// Takes all the CPU that it can get, until the test is over.
#include "stage.h"

int main(void) {
    while (!is_open("stop"))
        spin(0.01);
    return 0;
}
