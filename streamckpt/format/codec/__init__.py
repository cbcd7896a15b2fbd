"""The lossless compression of tensor bytes, a chunk at a time.

A chunk is a sequence of **words** of 1, 2, 4 or 8 bytes, such as floats. A **plane** is the same byte of every word.
The plane that holds the exponents of floats compresses well, and those that hold their mantissas are noise. So each
word is cut into **lanes** of one or more neighbouring planes, and only the lanes that gain from it are coded.

Chunks of float32 and bfloat16 are nearly all of a training state. The C kernel does all the work for those, outside
the GIL. Any other chunk, and every chunk if there was no compiler, goes through `lanes`.

    chunk_codec   what the rest of the package calls
    lanes         chooses the lanes of any chunk, and writes and reads it
    planes        cuts words into lanes and joins them again
    tiers         the tiered code of one lane
    zstd          one lane as a zstd frame
    kernel        loads the fastest build of the C kernel, and calls it
    build         compiles the files in c/, where kernel.h is the place to start
    buffers       the types that all of these share
"""
