// What every C source starts with. `native.py` defines THREAD_POOL before it.

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

typedef void work_on_share(const void *job, int share, int shares);

struct shares {
    work_on_share *work;
    const void *job;
    int count, taken;
};

// The number of threads is the runtime's to choose, so each takes shares until none is left.
static void take_shares(void *argument) {
    struct shares *shares = argument;
    int share;
    while ((share = __atomic_fetch_add(&shares->taken, 1, __ATOMIC_RELAXED)) < shares->count)
        shares->work(shares->job, share, shares->count);
}

// Does each of `count` shares of a job once, on torch's threads.
INLINE void in_parallel(work_on_share *work, const void *job, int count) {
    void (*start_team)(void (*)(void *), void *, unsigned, unsigned) = (void *)THREAD_POOL;
    struct shares shares = {work, job, count, 0};
    if (count > 1 && start_team)
        start_team(take_shares, &shares, 0, 0);
    else
        take_shares(&shares);
}
