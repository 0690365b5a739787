/* Reading the fields of a block, for the LANES rows of a tile that start at `lane`.

   A *step* is four neighbouring weights of each row: one vector of byte codes. */

INLINE void prefetch_bytes(const uint8_t *p, int size) {
    UNROLL for (int at = 0; at < size; at += CACHE_LINE) __builtin_prefetch(p + at, 0, 3);
}

INLINE int span_steps(Format f) { return span_weights(f) / 4; }
INLINE bool is_full_range(Format f) { return f.bits == 8 || f.coding == CODEBOOK; }
INLINE int code_zero(Format f) { return NARROW_PARTIALS && is_full_range(f) ? 0 : f.zero; }
INLINE int largest_code(Format f) { return is_full_range(f) ? 128 : (1 << f.bits) - 1; }

/* How many steps one partial can sum: a power of two, up to `wanted`. */
INLINE int safe_steps(int largest, int wanted) {
    int room = NARROW_PARTIALS ? 32767 / (2 * 127 * largest) : wanted;
    return MIN(wanted, 1 << (31 - __builtin_clz(room)));
}

INLINE Words bit_slice(Format f, const uint8_t *p, int bits, int step, int to_bit) {
    int n_vectors = span_weights(f) * bits / 32, shift = step / n_vectors * bits - to_bit;
    Words v = load_words(p + step % n_vectors * 4 * TILE_ROWS);
    return (shift >= 0 ? v >> shift : v << -shift) & 0x01010101u * (((1u << bits) - 1) << to_bit);
}

INLINE Words trits(const uint8_t *span, int lane, int step) {
    if (step == 15) {
        Words last = load_u8(span + 12 * TILE_ROWS + lane);
        last |= last << 12;
        return (last | last << 6) & 0x03030303;
    }
    Bytes fraction = (Bytes)load_words(span + step % 3 * 4 * TILE_ROWS + 4 * lane);
    UNROLL for (int digit = 0; digit < step / 3; digit++) fraction += fraction + fraction;
    return (Words)(-(Bytes)(fraction > 85) - (Bytes)(fraction > 170));
}

/* A step's codes. Codes of one or two bits are multiplied by 2^lift. */
INLINE Words step_codes(Format f, const uint8_t *span, int lane, int step, int lift) {
    static const uint8_t codebook[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
    if (f.coding == TRITS) return trits(span, lane, step);
    const uint8_t *p = span + scale_bytes(f) + 4 * lane;
    int low_bits = 1 << (31 - __builtin_clz(f.bits));
    Words codes = bit_slice(f, p, low_bits, step, lift);
    if (low_bits < f.bits)
        codes |= bit_slice(f, p + TILE_ROWS * span_weights(f) * low_bits / 8, f.bits - low_bits, step, low_bits);
    if (f.coding == CODEBOOK) codes = look_up(codebook, codes);
    return code_zero(f) != f.zero ? codes ^ 0x80808080 : codes;
}

INLINE Words scale_word(Format f, const uint8_t *span, int lane) {
    if (scale_bytes(f) == 4 * TILE_ROWS) return load_words(span + 4 * lane);
    return load_u16(span + 2 * lane) | load_u8(span + 2 * TILE_ROWS + lane) << 16;
}

INLINE Ints scale_field(Format f, Words word, int field) {
    return (Ints)(word >> field * f.scale_bits & ((1u << f.scale_bits) - 1));
}

INLINE Ints group_scale(Format f, Words word, int group) {
    return scale_field(f, word, group * (1 + f.has_min)) - f.scale_zero;
}

/* Each group's sum of activations is multiplied by its min, or else by its scale, for the codes' zero point.
   These factors come in pairs of int16, in the order of a Chunk's sums. */
INLINE int span_pairs(Format f) { return f.group ? 32 / f.group : 0; }

INLINE Ints factor_pair(Format f, Words word, int pair) {
    int stride = (1 + f.has_min) * f.scale_bits, apart = span_pairs(f) * stride;
    uint32_t mask = (1u << f.scale_bits) - 1;
    word >>= pair * stride + f.has_min * f.scale_bits;
    Words both = apart == 16 ? word & mask * 0x10001 : (word & mask) | (word << (16 - apart) & mask << 16);
    return (Ints)((Pairs)both - (uint16_t)f.scale_zero);
}

INLINE Ints sum_pair(Format f, const Chunk *x, int pair) {
    return splat_word((f.group == 16 ? x->minus_sum16 : x->minus_sum32) + 2 * pair);
}

/* Minus the sum of a block's activations, times a constant. */
INLINE Ints block_offset(const Chunk *x, int index, int factor) {
    if (!factor) return (Ints){0};
    const Ints x128 = splat_word(&x->minus_sum_x128[index]);
    return 128 % factor ? (x128 >> 7) * factor : x128 >> __builtin_ctz(128 / factor);
}

/* The only rounding in a product. Both the one-token and the many-token kernels end each block here. */
INLINE void add_block(Floats *sum, Ints total, Floats d, float x_scale) {
    *sum = mul_add(to_floats(total), d * x_scale, *sum);
}

static void read_block_row(Format f, float *out, const Matrix *m, int row, float scale) {
    const int i = row % LANES, lane = row % TILE_ROWS - i;
    const uint8_t *p = m->data + row / TILE_ROWS * m->tile_bytes;
    float d = 0, dmin = 0;
    for (int at = 0; at < m->cols; at += span_weights(f), p += span_bytes(f)) {
        if (at % f.block == 0) {
            d = load_halves(p + 2 * lane)[i];
            dmin = f.has_min ? load_halves(p + 2 * (TILE_ROWS + lane))[i] : 0;
            p += head_bytes(f);
        }
        for (int step = 0; step < span_steps(f); step++) {
            float slope = d, offset = dmin;
            if (f.group) {
                Words word = scale_word(f, p, lane);
                slope *= (float)group_scale(f, word, 4 * step / f.group)[i];
                if (f.has_min) offset *= (float)scale_field(f, word, 4 * step / f.group * 2 + 1)[i];
            }
            uint32_t codes = step_codes(f, p, lane, step, 0)[i] ^ (code_zero(f) != f.zero ? 0x80808080 : 0);
            for (int k = at + 4 * step; k < MIN(m->cols, at + 4 * step + 4); k++, codes >>= 8)
                out[k] = (slope * (float)(f.step * (int)(codes & 0xff) - f.zero) - offset) * scale;
        }
    }
}
