/* Runs a program that is linked in. See test_instruction_sets.py, and runtime/program.py for the words of a call.
   Standard input holds the number of words and the words, then the number of buffers, and for each the word that
   points to it, its size and its bytes. Standard output gets the buffers back. */
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>

enum { ARENA = 2, CAPACITY = 3, NEEDED = 4, STATUS = 10, ARENA_SHORT = 1, GUARD = 1 << 16 };
extern int64_t entry(int64_t *call);

static int64_t next(void) {
    int64_t word = 0;
    return fread(&word, sizeof word, 1, stdin) ? word : 0;
}

/* Memory that ends at an inaccessible page. */
static char *fenced(int64_t size) {
    int64_t whole = (size + GUARD - 1) / GUARD * GUARD;
    char *start = mmap(NULL, whole + GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start, whole, PROT_READ | PROT_WRITE);
    return start + whole - size;
}

int main(void) {
    int64_t length = next(), words[length];
    for (int i = 0; i < length; i++) words[i] = next();
    int64_t count = next(), sizes[count];
    char *buffers[count];
    for (int i = 0; i < count; i++) {
        int64_t word = next();
        sizes[i] = next();
        words[word] = (int64_t)(buffers[i] = fenced(sizes[i]));
        if (fread(buffers[i], 1, sizes[i], stdin) != (size_t)sizes[i]) return 1;
    }
    while (entry(words) == ARENA_SHORT) {
        words[ARENA] = (int64_t)fenced(words[CAPACITY] = words[NEEDED]);
        words[STATUS] = 0;
    }
    for (int i = 0; i < count; i++) fwrite(buffers[i], 1, sizes[i], stdout);
    return words[STATUS] != 0;
}
