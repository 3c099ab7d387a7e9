/* Calls generated code on the bytes of standard input, and writes them back. See arm.py. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef void Entry(void *memory);
extern Entry entry __attribute__((weak));

/* Usage: driver SIZE [IMAGE OFFSET]. Without an image, `entry` must be linked in. */
int main(int count, char **arguments) {
    size_t size = strtoul(arguments[1], NULL, 10);
    Entry *function = entry;
    if (count == 4) {
        int file = open(arguments[2], O_RDONLY);
        char *image = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
        if (image == MAP_FAILED) return perror(arguments[2]), 1;
        function = (Entry *)(image + strtoul(arguments[3], NULL, 10));
    }
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED || fread(memory, 1, size, stdin) != size) return perror("input"), 1;
    function(memory);
    return fwrite(memory, 1, size, stdout) != size;
}
