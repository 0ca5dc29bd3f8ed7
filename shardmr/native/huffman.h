/* A quicker Huffman decoder for libjpeg to use on baseline JPEGs. It gives the very same coefficients. */
#ifndef SHARDMR_HUFFMAN_H
#define SHARDMR_HUFFMAN_H

#include <stdio.h>

#include <jpeglib.h>

/* Call this after `jpeg_start_decompress` and any `jpeg_crop_scanline`, with the region's left edge. The source must hold
   all of the file. If the file is of another kind, libjpeg keeps its own decoder. Damage goes to `error_exit`.
   Memory is from libjpeg's pool, and `client_data` is taken. */
void use_quick_huffman(j_decompress_ptr info, JDIMENSION left);

#endif
