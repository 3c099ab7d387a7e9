/* Trains on one batch, and then runs the model: train STEPS BATCH RATE. It reads the files x and labels, prints each
 * loss, and writes the model's scores for the first item to y. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net_train.h"

#define CHECK(condition) if (!(condition)) return fprintf(stderr, "line %d\n", __LINE__), 1

static void *contents(const char *path, size_t bytes) {
    FILE *file = fopen(path, "rb");
    void *data = malloc(bytes);
    if (!file || fread(data, 1, bytes, file) != bytes) exit(2);
    fclose(file);
    return data;
}

int main(int argc, char **argv) {
    static net_train_call step;
    static net_call run;
    float loss, rate, *x, first;
    uint8_t taken;
    int64_t *labels;
    void *before = malloc(NET_STATE_BYTES);
    FILE *file;
    int i, status;

    CHECK(argc == 4);
    step.sizes[0] = atoi(argv[2]);
    rate = (float)atof(argv[3]);
    CHECK(net_train_plan(&step) == NET_OK);
    step.arena = malloc(step.arena_bytes = step.arena_needed);
    net_reset(step.state = malloc(NET_STATE_BYTES), 0);
    step.inputs[0] = x = (float *)contents("x", step.input_bytes[0]);
    step.inputs[1] = labels = (int64_t *)contents("labels", step.input_bytes[1]);
    step.inputs[2] = &rate;
    step.outputs[0] = &loss;
    step.outputs[1] = &taken;
    for (i = 0; i < atoi(argv[1]); i++) {
        CHECK(net_train_run(&step) == NET_OK && taken);
        printf("%.7g\n", loss);
    }

    memcpy(before, step.state, NET_STATE_BYTES);
    first = x[0];
    x[0] = NAN;
    CHECK(net_train_run(&step) == NET_OK && !taken);
    x[0] = first;
    labels[0] = 1000;
    status = net_train_run(&step);
    CHECK(status >= NET_BAD_INPUT && strstr(net_train_message(status), "a class index"));

    run.sizes[0] = 1;
    CHECK(net_plan(&run) == NET_OK);
    run.arena = malloc(run.arena_bytes = run.arena_needed);
    run.state = step.state;
    run.inputs[0] = x;
    run.outputs[0] = malloc(run.output_bytes[0]);
    CHECK(net_run(&run) == NET_OK);
    CHECK(!memcmp(before, step.state, NET_STATE_BYTES));
    file = fopen("y", "wb");
    CHECK(file && fwrite(run.outputs[0], 1, run.output_bytes[0], file) == run.output_bytes[0] && !fclose(file));
    return 0;
}
