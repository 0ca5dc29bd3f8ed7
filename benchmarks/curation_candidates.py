"""What curation.py times: `python curation_candidates.py FUNCTION SOURCE OUT`. Each function imports only what it uses."""

import os
import sys

CORES = len(os.sched_getaffinity(0))


def fetch_shardmr(source, out):
    import shardmr as smr

    urls = smr.from_table(source, samples_per_shard=1000).fetch(allow_private=True, retries=0)
    urls.map(smr.image.Resize(256, upscale=False)).write(out, max_failure_rate=0.4, progress=False)


def fetch_img2dataset(source, out):
    """Its default scaling is OpenCV's area filter, which is antialiased too. 64 threads are no faster."""
    from img2dataset import download

    download(
        source, input_format="csv", caption_col="txt", output_folder=out, output_format="webdataset", retries=0,
        image_size=256, resize_mode="keep_ratio", resize_only_if_bigger=True, encode_quality=90, extract_exif=False,
        compute_hash=None, number_sample_per_shard=1000, processes_count=CORES, thread_count=256,
    )  # fmt: skip


def dedupe_shardmr(source, out):
    import shardmr as smr

    smr.from_table(source).distinct_near("text").write(out, progress=False)


def dedupe_datatrove(source, out):
    """Its four stages, with its default of 14 bands of 8 hashes over runs of 5 words."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import dedup
    from datatrove.pipeline.dedup.minhash import MinhashConfig
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    config, kept = MinhashConfig(), JsonlWriter(f"{out}/kept", compression=None)
    stages = [
        (CORES, [JsonlReader(source), dedup.MinhashDedupSignature(f"{out}/signatures", config)]),
        (config.num_buckets, [dedup.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets", config=config)]),
        (1, [dedup.MinhashDedupCluster(f"{out}/buckets", f"{out}/remove", config)]),
        (CORES, [JsonlReader(source), dedup.MinhashDedupFilter(f"{out}/remove"), kept]),
    ]
    for number, (tasks, steps) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks=tasks, workers=min(tasks, CORES), logging_dir=f"{out}/logs{number}").run()


def decontaminate_shardmr(source, out):
    import shardmr as smr

    items = smr.from_table(f"{source}-items.jsonl")
    smr.from_table(source).decontaminate(items, "text", ngram=13).write_table(f"{out}/kept/%05d.jsonl", progress=False)


def decontaminate_datatrove(source, out, language="en"):
    """Set to our rule: digits and accents count. Its indexer needs lighteval, so the index is made here, of its parts."""
    import json

    import numpy as np
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.text import TextNormConfig, ngrams, simplify_text

    plain = TextNormConfig(norm_numbers=False, norm_unicode_diacritics=False)
    config = NGramsDecontConfig(n_grams=13, norm_config=plain)
    indexer, step = (NGramsDecontFilter(f"{out}/index", config, language=language) for _ in range(2))
    with open(f"{source}-items.jsonl") as lines:
        items = [indexer.tokenizer.word_tokenize(simplify_text(json.loads(line)["text"], plain)) for line in lines]
    hashes = {indexer.hash_func(" ".join(run)) for words in items for run in ngrams(words, 13)}
    os.makedirs(f"{out}/index", exist_ok=True)
    np.array([*hashes], config.hash_config.np_descr).tofile(f"{out}/index/items.index.hashes")
    steps = [JsonlReader(source), step, JsonlWriter(f"{out}/kept", compression=None)]
    LocalPipelineExecutor(steps, tasks=CORES, workers=CORES, logging_dir=f"{out}/logs").run()


def decontaminate_datatrove_on_spaces(source, out):
    """With `str.split` in place of its spaCy tokenizer, which is as quick as it can be made."""
    from datatrove.utils.word_tokenizers import WordTokenizer

    class OnSpaces(WordTokenizer):
        word_tokenize = sent_tokenize = span_tokenize = staticmethod(str.split)

    decontaminate_datatrove(source, out, OnSpaces())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
