// The hand-written parts of the CPU's loops. `c_source.py` writes the rest, which calls these, and
// puts before them the type `real`, the columns of a row, and the constants of `noise.py`.
//
// Loops are vectorised by the compiler, so element functions choose by value and never branch, but
// on a dtype, which is known once they are inlined.

enum dtype { float64, float32, bfloat16, float16, int16, int8, uint8 };

// A block's elements in one tensor.
typedef struct {
    void *data;
    enum dtype dtype;
} block;

INLINE block locate(int64_t address, int64_t start, enum dtype dtype) {
    int size = dtype == float64 ? 8 : dtype == float32 ? 4 : dtype >= int8 ? 1 : 2;
    return (block){(char *)address + start * size, dtype};
}

// Arithmetic. A NaN passes through all of it.

#define maximum(x, y) (((x) > (y)) | ((x) != (x)) ? (x) : (y))
#define minimum(x, y) (((x) < (y)) | ((x) != (x)) ? (x) : (y))
#define sign(x) ((x) > 0 ? 1 : (x) < 0 ? -1 : (x) == 0 ? 0 : (x))

INLINE uint32_t as_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

INLINE float as_float(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

INLINE uint32_t clamp_bits(uint32_t bits, uint32_t low, uint32_t high) {
    bits = bits < low ? low : bits;
    return bits > high ? high : bits;
}

// Its order is fixed, whatever the width of the processor's vectors.
INLINE double sum_of(const real *terms, int length) {
    real lanes[32] = {0};
    int whole = length & -32;
    for (int start = 0; start < whole; start += 32)
#pragma omp simd
        for (int lane = 0; lane < 32; lane++) lanes[lane] += terms[start + lane];
    for (int i = whole; i < length; i++) lanes[i - whole] += terms[i];
    for (int half = 16; half; half /= 2)
        for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    return lanes[0];
}

// 16-bit floats. Compilers convert them one at a time, so it is done here on their bits.

INLINE float widen(uint32_t bits, enum dtype dtype) {
    if (dtype == bfloat16) return as_float(bits << 16);
    uint32_t size = bits & 0x7FFF;
    uint32_t normal = (size << 13) + (size >= 0x7C00 ? 224u << 23 : 112u << 23);
    uint32_t subnormal = as_bits((int32_t)size * 0x1p-24f);
    return as_float((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

INLINE uint32_t narrow(float x, enum dtype dtype) {
    uint32_t bits = as_bits(x), size = bits & 0x7FFFFFFF;
    if (dtype == bfloat16) return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    uint32_t normal = clamp_bits((size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13, 0, 0x7C00);
    // Beside 0.5, the last place of a float is that of a subnormal half.
    uint32_t subnormal = as_bits(as_float(size) + 0.5f) - as_bits(0.5f);
    return (x != x ? 0x7E00 : size < 113u << 23 ? subnormal : normal) | (bits >> 16 & 0x8000);
}

// Rounding noise.

INLINE uint32_t mix(uint32_t bits, uint32_t mixer) {
    bits = (bits ^ bits >> 16) * mixer;
    return bits ^ bits >> 13;
}

INLINE uint32_t element_noise(const int64_t *row, int64_t start, int i) {
    return mix(((uint32_t)start + i) * ELEMENT_STRIDE + (uint32_t)row[NOISE_KEY], FIRST_MIXER);
}

// Storage formats. A store rounds by `noise` times `multiplier`, or if that is 0, to nearest.

INLINE real load_plain(block from, int i) {
    switch (from.dtype) {
        case float64: return ((double *)from.data)[i];
        case float32: return ((float *)from.data)[i];
        case int16: return ((int16_t *)from.data)[i];
        case int8: return ((int8_t *)from.data)[i];
        case uint8: return ((uint8_t *)from.data)[i];
        default: return widen(((uint16_t *)from.data)[i], from.dtype);
    }
}

INLINE void store_plain(block to, int i, real value, uint32_t noise, uint32_t multiplier) {
    if (to.dtype == float64) {
        ((double *)to.data)[i] = value;
    } else if (to.dtype == float32) {
        ((float *)to.data)[i] = value;
    } else if (multiplier) {
        // A NaN with a full mantissa would carry into the sign bit, and come out as zero.
        uint32_t bits = value != value ? 0x7FC00000 : as_bits(value);
        ((uint16_t *)to.data)[i] = (bits + (noise * multiplier >> 16)) >> 16;
    } else {
        ((uint16_t *)to.data)[i] = narrow(value, to.dtype);
    }
}

INLINE int largest_code(enum dtype dtype) {
    return dtype == int16 ? INT16_MAX : dtype == int8 ? INT8_MAX : UINT8_MAX;
}

// Adding a large number leaves `steps` in the mantissa as a fixed-point one.
INLINE void store_integer(block to, int i, float steps, uint32_t noise, uint32_t multiplier) {
    int fraction_bits = to.dtype == int16 ? 7 : 14;
    float shifter = 1.5f * (1 << (23 - fraction_bits));
    uint32_t fixed = as_bits(steps + shifter) - as_bits(shifter);
    fixed += multiplier ? noise * multiplier >> (32 - fraction_bits) : 1u << (fraction_bits - 1);
    if (to.dtype == int16)
        ((uint16_t *)to.data)[i] = fixed >> fraction_bits;
    else
        ((uint8_t *)to.data)[i] = fixed >> fraction_bits;
}

INLINE uint32_t binade_bits(float rounded, enum dtype dtype) {
    uint32_t least_normal = dtype == bfloat16 ? 1u << 23 : 113u << 23;
    return clamp_bits(as_bits(rounded) & 0x7F800000, least_normal, UINT32_MAX);
}

INLINE float steps_per_binade(enum dtype dtype, enum dtype correction) {
    return largest_code(correction) << (dtype == bfloat16 ? 8 : 11);
}

INLINE real load_corrected(block from, block correction, int i) {
    float rounded = load_plain(from, i), step = 1 / steps_per_binade(from.dtype, correction.dtype);
    return rounded + load_plain(correction, i) * step * as_float(binade_bits(rounded, from.dtype));
}

INLINE void store_corrected(
    block to, block correction, int i, real value, uint32_t noise, uint32_t multiplier
) {
    uint32_t bits = narrow(value, to.dtype);
    float rounded = widen(bits, to.dtype), limit = largest_code(correction.dtype);
    // The reciprocal of a power of two is its exponent, negated.
    float per_binade = as_float(0x7F000000 - binade_bits(rounded, to.dtype));
    float steps = (value - rounded) * per_binade * steps_per_binade(to.dtype, correction.dtype);
    steps = steps < limit ? steps : limit;
    ((uint16_t *)to.data)[i] = bits;
    store_integer(correction, i, steps > -limit ? steps : -limit, noise, multiplier);
}

// Neighbours share a scale, so codes are unpacked before a block's loop and packed after it.

INLINE void unpack_block_scaled(block codes, block scales, int bits, float *values, int length) {
    float limit = largest_code(codes.dtype) >> (8 - bits);
    uint8_t bytes[BLOCK];
    if (bits == 4) {
        const uint8_t *pairs = codes.data;
        int sign = codes.dtype == int8 ? 8 : 0;
#pragma omp simd
        for (int i = 0; i < (length + 1) / 2; i++) {
            bytes[2 * i] = ((pairs[i] & 15) ^ sign) - sign;
            bytes[2 * i + 1] = ((pairs[i] >> 4) ^ sign) - sign;
        }
        codes.data = bytes;
    }
    for (int span = 0; span * SCALE_SPAN < length; span++) {
        float scale = load_plain(scales, span) * (1 / (limit * limit));
#pragma omp simd
        for (int lane = 0; lane < SCALE_SPAN; lane++) values[span * SCALE_SPAN + lane] = scale;
    }
#pragma omp simd
    for (int i = 0; i < length; i++) {
        float root = load_plain(codes, i);
        values[i] *= root * fabsf(root);
    }
}

INLINE void pack_block_scaled(
    block codes, block scales, int bits, float *values, int length, const int64_t *row,
    int64_t start, uint32_t multiplier
) {
    float limit = largest_code(codes.dtype) >> (8 - bits), factors[BLOCK];
    uint8_t bytes[BLOCK + 1], *pairs = codes.data;
    if (bits == 4) codes.data = bytes;
    for (int i = length; i % SCALE_SPAN; i++) values[i] = 0;
    for (int span = 0; span * SCALE_SPAN < length; span++) {
        uint32_t largest = 0;
        for (int lane = 0; lane < SCALE_SPAN; lane++) {
            uint32_t size = as_bits(values[span * SCALE_SPAN + lane]) & 0x7FFFFFFF;
            largest = size > largest ? size : largest;
        }
        // Rounded up to bf16, and kept among the normal numbers so that its root has a reciprocal.
        largest = (clamp_bits(largest, 0x00800000, 0x7F7F0000) + 0xFFFF) & 0xFFFF0000;
        ((uint16_t *)scales.data)[span] = largest >> 16;
        float factor = limit / sqrtf(as_float(largest));
#pragma omp simd
        for (int lane = 0; lane < SCALE_SPAN; lane++) factors[span * SCALE_SPAN + lane] = factor;
    }
#pragma omp simd
    for (int i = 0; i < length; i++) {
        float steps = sqrtf(fabsf(values[i])) * factors[i];
        steps = steps < limit ? steps : limit;
        if (codes.dtype == int8)
            steps = copysignf(steps, values[i]);
        else
            steps = values[i] > 0 ? (steps > 1 ? steps : 1) : 0;
        store_integer(codes, i, steps, element_noise(row, start, i), multiplier);
    }
    if (bits == 4) {
        bytes[length] = 0;
#pragma omp simd
        for (int i = 0; i < (length + 1) / 2; i++)
            pairs[i] = (bytes[2 * i] & 15) | bytes[2 * i + 1] << 4;
    }
}

// A step. `executor/native.py` packs `struct batch`.

struct batch {
    int64_t rows, blocks;
    int64_t *words;    // [rows, WIDTH]
    double *scalars;   // [rows, SCALARS]
    double *partials;  // [blocks, the sums of a pass]
    double *sums;      // [rows, the sums of a pass]
};

INLINE void open_row(int64_t *row, double count) {
    uint32_t key = (uint32_t)row[SEED] + (uint32_t)(int64_t)count * STEP_STRIDE;
    key = mix(mix(key, FIRST_MIXER), SECOND_MIXER);
    row[NOISE_KEY] = key + (uint32_t)row[FIRST_ELEMENT] * ELEMENT_STRIDE;
}

#ifdef SUMS  // A pass.

static void update_block(
    const int64_t *row, const double *scalars, const int64_t *stacks, int64_t start, int length,
    double *partials
);

struct job {
    const struct batch *batch;
    const int64_t *stacks;
};

static void update_share(const void *argument, int share, int shares) {
    const struct job *job = argument;
    const struct batch *batch = job->batch;
    int64_t next = batch->blocks * share / shares, end = batch->blocks * (share + 1) / shares;
    for (int64_t index = 0; next < end;) {
        const int64_t *row = batch->words + index * WIDTH;
        int64_t start = (next - row[FIRST_BLOCK]) * BLOCK, left = row[LENGTH] - start;
        if (left <= 0) {
            index++;
            continue;
        }
        if (row[GRAD] != NO_GRADIENT)
            update_block(
                row, batch->scalars + index * SCALARS, job->stacks, start,
                left < BLOCK ? left : BLOCK, batch->partials + next * SUMS
            );
        next++;
    }
}

// Blocks are added in their order, so sums do not depend on the number of threads.
static void collect_sums(const struct batch *batch) {
    for (int64_t index = 0; index < batch->rows; index++) {
        const int64_t *row = batch->words + index * WIDTH;
        int64_t blocks = row[GRAD] == NO_GRADIENT ? 0 : (row[LENGTH] + BLOCK - 1) / BLOCK;
        for (int position = 0; position < SUMS; position++) {
            double total = 0;
            for (int64_t each = row[FIRST_BLOCK]; each < row[FIRST_BLOCK] + blocks; each++)
                total += batch->partials[each * SUMS + position];
            batch->sums[index * SUMS + position] = total;
        }
    }
}

void make_pass(const struct batch *batch, const int64_t *stacks, int shares) {
    in_parallel(update_share, &(struct job){batch, stacks}, shares);
    collect_sums(batch);
}

#endif
