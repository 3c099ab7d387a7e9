/* Calls generated code on a stack that grows as one on Windows does: only when the page just below it is touched.
 * Wine is more lenient. Usage: growing_stack IMAGE OFFSET. It prints what the function there gives for 1, 2, 3, 4. */
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#ifdef __x86_64__
typedef __attribute__((ms_abi)) int64_t Function(int64_t, int64_t, int64_t, int64_t);
#else
typedef int64_t Function(int64_t, int64_t, int64_t, int64_t);
#endif

enum { PAGE = 4096, STACK = 1 << 20, SKIPPED_THE_GUARD_PAGE = 3 };

static Function *function;
static char *lowest;
static int64_t result;

static void grow(int signal, siginfo_t *fault, void *context) {
    char *touched = fault->si_addr;
    if (touched >= lowest || touched < lowest - PAGE) _exit(SKIPPED_THE_GUARD_PAGE);
    mprotect(lowest -= PAGE, PAGE, PROT_READ | PROT_WRITE);
}

static void call(void) {
    result = function(1, 2, 3, 4);
}

int main(int count, char **arguments) {
    int file = open(arguments[1], O_RDONLY);
    char *image = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
    function = (Function *)(image + atol(arguments[2]));

    static char handler_stack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = handler_stack, .ss_size = sizeof handler_stack}, NULL);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = grow, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL);

    ucontext_t outside, inside;
    getcontext(&inside);
    inside.uc_stack.ss_sp = mmap(NULL, STACK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    inside.uc_stack.ss_size = STACK;
    inside.uc_link = &outside;
    lowest = (char *)inside.uc_stack.ss_sp + STACK;
    makecontext(&inside, call, 0);
    swapcontext(&outside, &inside);
    printf("%ld\n", (long)result);
}
