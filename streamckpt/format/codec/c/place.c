/* Copying the wanted parts of a raw chunk to where they belong. */

#include "vectors.h"

#define SHORT_COPY 256

/* A copy whose result nobody is about to read. Through the cache, each line would first be fetched. */
static void copy_past_cache(uint8_t *out, const uint8_t *in, size_t size) {
    size_t done = 0;
    if (size >= SHORT_COPY) {
        done = -(uintptr_t)out % CACHE_LINE;
        memcpy(out, in, done);
        size_t lines_end = size - (size - done) % CACHE_LINE;
        for (; done < lines_end; done += VECTOR_SIZE) {
            store_past_cache(out + done, load(in + done));
        }
    }
    memcpy(out + done, in + done, size - done);
}

/* Copies as much of each run as lies in the chunk. */
static void place_runs(const uint8_t *raw, int64_t chunk_size, struct placement placement) {
    int64_t first_run = placement.offset < 0 ? -placement.offset / placement.step : 0;
    for (int64_t run = first_run; run < placement.runs; run++) {
        int64_t run_start = placement.offset + run * placement.step;
        if (run_start >= chunk_size) {
            break;
        }
        int64_t start = run_start < 0 ? 0 : run_start;
        int64_t stop = run_start + placement.size < chunk_size ? run_start + placement.size : chunk_size;
        if (start < stop) {
            uint8_t *out = placement.address + run * placement.address_step + (start - run_start);
            copy_past_cache(out, raw + start, (size_t)(stop - start));
        }
    }
}

EXPORTED void place(const uint8_t *raw, size_t size, const struct placement *placements, size_t count) {
    for (size_t index = 0; index < count; index++) {
        place_runs(raw, (int64_t)size, placements[index]);
    }
    end_stores_past_cache();
}
