// Look-ups on the CPU, each from its cores' slices where they lie. `native.py` puts before this the
// type `real`, and the sizes, so that each product compiles to loops of known length:
//
//   CORES, WIDTH
//   LEFT[k], COLUMNS[k]  a slice of core k is a matrix of its left rank, by q times its right rank
//   ROWS[k]              the product of the first k slices is [ROWS[k], LEFT[k]]
//   LARGEST              the most elements that any such product has
//   EACH_CORE            STEP(0) STEP(1) ..., since a loop would be unrolled too late to vectorise

struct job {
    int64_t count;
    const int64_t *core_rows;  // [count, CORES]
    const int64_t *targets;    // [count]. Those of one bag are neighbours.
    const real *scales;        // [count]
    real *rows;                // The output, or its gradient: [targets, WIDTH].
    real *scratch;             // [shares, CORES + 1, LARGEST]
    const real *cores[CORES];
    int64_t core_sizes[CORES];
    real *totals[CORES];  // [shares, the core's size]
};

// As many neighbours of a result as can be summed in registers.
#define STRIP 64

INLINE void add_strip(real *c, const real *a, int a_step, const real *b, int P, int N, int length) {
    real sums[STRIP];
    for (int n = 0; n < length; n++) sums[n] = 0;
    for (int p = 0; p < P; p++)
#pragma omp simd
        for (int n = 0; n < length; n++) sums[n] += a[p * a_step] * b[p * N + n];
#pragma omp simd
    for (int n = 0; n < length; n++) c[n] += sums[n];
}

// c[M, N] += a·b[P, N], where a's element (m, p) lies at m·m_stride + p·p_stride.
INLINE void add_product(
    real *c, const real *a, int m_stride, int p_stride, const real *b, int M, int P, int N
) {
    int whole = N - N % STRIP;
    for (int m = 0; m < M; m++, a += m_stride, c += N) {
        for (int n = 0; n < whole; n += STRIP) add_strip(c + n, a, p_stride, b + n, P, N, STRIP);
        if (N % STRIP) add_strip(c + whole, a, p_stride, b + whole, P, N, N % STRIP);
    }
}

// c[M, P] = a[M, N]·b[P, N]ᵀ
INLINE void multiply_by_transpose(real *c, const real *a, const real *b, int M, int P, int N) {
    for (int m = 0; m < M; m++, a += N, c += P)
        if (N < 16) {  // Too short to sum across a vector.
#pragma omp simd
            for (int p = 0; p < P; p++) {
                real sum = 0;
                for (int n = 0; n < N; n++) sum += a[n] * b[p * N + n];
                c[p] = sum;
            }
        } else {
            for (int p = 0; p < P; p++) {
                real sum = 0;
#pragma omp simd reduction(+ : sum)
                for (int n = 0; n < N; n++) sum += a[n] * b[p * N + n];
                c[p] = sum;
            }
        }
}

INLINE int64_t slice_start(const struct job *job, int64_t i, int k) {
    return job->core_rows[i * CORES + k] * LEFT[k] * COLUMNS[k];
}

// Row k of `prefixes` is the product of look-up i's first k slices. This makes the next from it.
INLINE void extend_prefix(const struct job *job, int64_t i, real *prefixes, int k) {
    real *before = prefixes + k * LARGEST, *after = before + LARGEST;
    const real *slice = job->cores[k] + slice_start(job, i, k);
    memset(after, 0, ROWS[k] * COLUMNS[k] * sizeof(real));
    add_product(after, before, LEFT[k], 1, slice, ROWS[k], LEFT[k], COLUMNS[k]);
}

// Adds to the gradient of core k's slice, and replaces prefix k by its own gradient. Row k + 1 must
// have been replaced so already.
INLINE void pull_back(const struct job *job, int64_t i, int share, real *prefixes, int k) {
    int64_t start = slice_start(job, i, k);
    real *total = job->totals[k] + share * job->core_sizes[k] + start;
    real *prefix = prefixes + k * LARGEST, *pulled = prefix + LARGEST;
    add_product(total, prefix, 1, LEFT[k], pulled, LEFT[k], ROWS[k], COLUMNS[k]);
    const real *slice = job->cores[k] + start;
    if (k) multiply_by_transpose(prefix, pulled, slice, ROWS[k], LEFT[k], COLUMNS[k]);
}

// A share starts with a bag, so that no two add to one row of the output.
INLINE int64_t share_start(const struct job *job, int share, int shares) {
    int64_t i = job->count * share / shares;
    while (0 < i && i < job->count && job->targets[i] == job->targets[i - 1]) i++;
    return i;
}

static void forward_share(const void *argument, int share, int shares) {
    const struct job *job = argument;
    real *prefixes = job->scratch + (int64_t)share * (CORES + 1) * LARGEST;
    prefixes[0] = 1;
    int64_t end = share_start(job, share + 1, shares);
    for (int64_t i = share_start(job, share, shares); i < end; i++) {
#define STEP(k) extend_prefix(job, i, prefixes, k);
        EACH_CORE
#undef STEP
        real *row = job->rows + job->targets[i] * WIDTH, scale = job->scales[i];
#pragma omp simd
        for (int n = 0; n < WIDTH; n++) row[n] += prefixes[CORES * LARGEST + n] * scale;
    }
}

static void backward_share(const void *argument, int share, int shares) {
    const struct job *job = argument;
    real *prefixes = job->scratch + (int64_t)share * (CORES + 1) * LARGEST;
    prefixes[0] = 1;
    for (int64_t i = job->count * share / shares; i < job->count * (share + 1) / shares; i++) {
#define STEP(k) if (k < CORES - 1) extend_prefix(job, i, prefixes, k);
        EACH_CORE
#undef STEP
        const real *row = job->rows + job->targets[i] * WIDTH, scale = job->scales[i];
#pragma omp simd
        for (int n = 0; n < WIDTH; n++) prefixes[CORES * LARGEST + n] = row[n] * scale;
#define STEP(k) pull_back(job, i, share, prefixes, CORES - 1 - k);
        EACH_CORE
#undef STEP
    }
}

void forward(const struct job *job, int shares) { in_parallel(forward_share, job, shares); }

void backward(const struct job *job, int shares) { in_parallel(backward_share, job, shares); }
