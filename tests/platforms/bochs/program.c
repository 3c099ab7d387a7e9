/* Runs an exported model once, with no system, and prints its status and outputs in hexadecimal through Bochs. */
#include "net.h"

extern const char inputs[]; /* one after another, each at a multiple of 64 */

static void out(uint16_t port, char byte) {
    __asm__ volatile("outb %0, %1" : : "a"(byte), "Nd"(port));
}

static void send(uint16_t port, const char *text) {
    while (*text) out(port, *text++);
}

enum { CONSOLE = 0xE9, POWER = 0x8900 };

static void print(const char *label, const void *data, size_t bytes) {
    send(CONSOLE, label);
    for (const unsigned char *byte = data; bytes--; byte++) {
        out(CONSOLE, "0123456789abcdef"[*byte >> 4]);
        out(CONSOLE, "0123456789abcdef"[*byte & 15]);
    }
    send(CONSOLE, ";\n");
}

static size_t rounded(size_t bytes) {
    return (bytes + 63) / 64 * 64;
}

static int run(net_call *call) {
    int status = net_plan(call);
    if (status != NET_OK) return status;
    const char *input = inputs;
    for (int i = 0; i < NET_INPUTS; input += rounded(call->input_bytes[i++])) call->inputs[i] = input;
    char *spare = (char *)HEAP;
    for (int i = 0; i < NET_OUTPUTS; spare += rounded(call->output_bytes[i++])) call->outputs[i] = spare;
    net_reset(call->state = spare, 0);
    call->arena = spare + NET_STATE_BYTES;
    call->arena_bytes = MEMORY - (size_t)call->arena;
    return net_run(call);
}

__attribute__((section(".text.start"))) void start(void) {
    static net_call call;
    int status = run(&call);
    print("status=", &status, sizeof status);
    for (int i = 0; status == NET_OK && i < NET_OUTPUTS; i++) {
        print("shape=", call.output_shapes[i], sizeof call.output_shapes[i]);
        print("output=", call.outputs[i], call.output_bytes[i]);
    }
    send(POWER, "Shutdown");
}

/* An export may import these. */
void *memset(void *to, int byte, size_t count) {
    for (volatile char *at = to; count--;) at[count] = (char)byte;
    return to;
}

void *memmove(void *to, const void *from, size_t count) {
    volatile char *target = to;
    const char *source = from;
    for (size_t i = 0; i < count; i++) {
        size_t at = to < from ? i : count - 1 - i;
        target[at] = source[at];
    }
    return to;
}

void *memcpy(void *to, const void *from, size_t count) {
    return memmove(to, from, count);
}

__asm__(".section .rodata\n.balign 64\ninputs: .incbin \"inputs.bin\"\n.text");
