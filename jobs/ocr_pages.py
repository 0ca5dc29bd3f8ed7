"""Add the field `txt` to scanned pages, with Tesseract, which every worker needs on its PATH.

python jobs/ocr_pages.py scanned/ ocr/ --language deu

Pages without text are dropped. A page that fails or takes too long is set aside, and the job resumes if run again.
"""

import argparse
import shlex

import shardmr as smr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("out")
    parser.add_argument("--field", default="png", help="the field with the page")
    parser.add_argument("--language", default="eng")
    parser.add_argument("--scheduler", help="a Dask scheduler's address; by default a local cluster")
    args = parser.parse_args()

    tesseract = shlex.join(["tesseract", f"sample.{args.field}", "sample", "-l", args.language, "quiet"])
    command = f"OMP_THREAD_LIMIT=1 {tesseract} && {{ grep -q '[[:alnum:]]' sample.txt || exit 77; }}"
    pages = smr.read(args.source).shell(command, timeout=120)
    print(pages.write(args.out, client=args.scheduler, max_failure_rate=0.01))


if __name__ == "__main__":
    main()
