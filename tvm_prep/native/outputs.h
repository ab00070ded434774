/* The memory of outputs. Included by runtime.c alone.

   The C library hands large blocks back to the system, and touching new pages can take longer than
   the call itself, as with a decoder's cache. So a large output that a caller releases waits here
   for the next call. Every block comes from aligned_alloc(), and may go to free() instead. */
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

#define LARGE_OUTPUT_BYTES ((size_t)1 << 16)

typedef struct spare_output {
  struct spare_output *next;
} spare_output;

typedef struct {
  pthread_mutex_t lock;
  spare_output *first;
  size_t room; /* No more is kept than the last call handed out. */
} spare_outputs;

static void *new_output(spare_outputs *spares, size_t bytes) {
  if (bytes < LARGE_OUTPUT_BYTES) return aligned_alloc(ALIGNMENT, round_up(bytes + 1, ALIGNMENT));
  pthread_mutex_lock(&spares->lock);
  spare_output **link = &spares->first;
  while (*link && (malloc_usable_size(*link) < bytes || malloc_usable_size(*link) > 2 * bytes))
    link = &(*link)->next;
  void *block = *link;
  if (block) *link = (*link)->next;
  pthread_mutex_unlock(&spares->lock);
  if (block) return block;
  /* Up to an eighth to spare, so that the block also serves an output that grows with each call. */
  bytes = round_up(bytes, (size_t)1 << (60 - __builtin_clzl(bytes)));
  if ((block = aligned_alloc(ALIGNMENT, bytes)) && bytes >= 2 * HUGE_PAGE_BYTES)
    madvise((void *)round_up((uintptr_t)block, PAGE_BYTES), bytes - PAGE_BYTES, MADV_HUGEPAGE);
  return block;
}

static void keep_output(spare_outputs *spares, spare_output *block) {
  size_t bytes = malloc_usable_size(block);
  pthread_mutex_lock(&spares->lock);
  bool kept = bytes >= LARGE_OUTPUT_BYTES && bytes <= spares->room;
  if (kept) block->next = spares->first, spares->first = block, spares->room -= bytes;
  pthread_mutex_unlock(&spares->lock);
  if (!kept) free(block);
}

/* After a call: drop the blocks that it had no use for. */
static void reset_outputs(spare_outputs *spares, size_t room) {
  pthread_mutex_lock(&spares->lock);
  spare_output *block = spares->first;
  spares->first = NULL, spares->room = room;
  pthread_mutex_unlock(&spares->lock);
  for (spare_output *next; block; block = next) next = block->next, free(block);
}
