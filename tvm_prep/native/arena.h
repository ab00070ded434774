/* The memory for the tensors inside one call. Included by runtime.c alone.

   The entry function knows when each tensor is born and dies. Its place is the first gap that
   fits, so a new size needs no planning, and sizes that depend on the data need nothing special. */
#include <stdbool.h>
#include <stddef.h>
#include <sys/mman.h>

#define ALIGNMENT 64
#define PAGE_BYTES ((size_t)1 << 16) /* the largest base page of any target */
#define HUGE_PAGE_BYTES ((size_t)1 << 21)

typedef struct block {
  size_t offset, bytes;
  struct block *next; /* in the order of their offsets */
} block;

typedef struct {
  char *base;
  size_t capacity;
  block *first;
} arena;

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

/* The arena may move. Its pages move with it, so nothing is copied or touched again. */
static bool resize_arena(arena *a, size_t bytes) {
  bytes = round_up(bytes, bytes < HUGE_PAGE_BYTES ? PAGE_BYTES : HUGE_PAGE_BYTES);
  char *base = a->base
                   ? mremap(a->base, a->capacity, bytes, MREMAP_MAYMOVE)
                   : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return false;
  if (bytes >= HUGE_PAGE_BYTES) madvise(base, bytes, MADV_HUGEPAGE);
  a->base = base;
  a->capacity = bytes;
  return true;
}

static bool place_block(arena *a, block *b, size_t bytes) {
  block **link = &a->first;
  size_t offset = 0;
  for (; *link && (*link)->offset - offset < bytes; link = &(*link)->next)
    offset = (*link)->offset + (*link)->bytes;
  size_t end = offset + bytes;
  /* Room to spare costs only addresses until it is used. */
  if (end > a->capacity && !resize_arena(a, 2 * end) && !resize_arena(a, end)) return false;
  *b = (block){offset, bytes, *link};
  *link = b;
  return true;
}

static void remove_block(arena *a, block *b) {
  block **link = &a->first;
  while (*link != b) link = &(*link)->next;
  *link = b->next;
}

static void free_arena(arena *a) {
  if (a->base) munmap(a->base, a->capacity);
  *a = (arena){0};
}
