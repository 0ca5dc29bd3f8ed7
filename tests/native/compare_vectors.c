/* Resamples noise with and without vectors. It needs no Python, so that it can run in an emulator. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "resample.h"

enum { SIDE = 100, ROUNDS = 300 };

static Axis random_axis(void) {
    const int start = rand() % SIDE, size = 1 + rand() % SIDE;
    return (Axis){start, 1 + rand() % (SIDE - start), size, 0, size};
}

int main(void) {
    static uint8_t in[SIDE * SIDE * 3], plain[sizeof in], vectors[sizeof in];
    int differing = 0;
    for (size_t at = 0; at < sizeof in; at++) in[at] = (uint8_t)rand();
    for (int round = 0; round < ROUNDS; round++) {
        const Pixels source = {in, SIDE * 3, 0, 0, round % 4 ? 3 : 1};
        Weights rows = {0}, columns = {0};
        differing += !make_weights(&rows, random_axis(), round % FILTERS, 0) ||
                     !make_weights(&columns, random_axis(), round % FILTERS, round % 2) ||
                     !resample(source, &rows, &columns, plain, 0) || !resample(source, &rows, &columns, vectors, 1) ||
                     memcmp(plain, vectors, sizeof in);
        free_weights(&rows);
        free_weights(&columns);
    }
    printf("%s: %d of %d differ\n", instruction_set(), differing, ROUNDS);
    return 0;
}
