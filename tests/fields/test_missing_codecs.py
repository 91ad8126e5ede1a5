"""A build without a codec, which .ci/check_without_codecs.py tries for real."""

import seams
from shards import encode, picture, run_script, write_tar


def test_it_warns_once_over_all_workers_and_epochs(tmp_path):
    # Every build leaves an animated WebP to Pillow.
    frames = [picture(8, 8, seed) for seed in range(2)]
    image = encode(frames[0], "WEBP", save_all=True, append_images=frames[1:])
    write_tar(tmp_path / "0.tar", {f"{n}.webp": image for n in range(8)})
    script = """
        import multiprocessing
        import pyshard, seams

        multiprocessing.set_start_method("fork")
        seams.core.CODECS.pop("webp", None)
        loader = pyshard.Loader(pyshard.ShardDataset("0.tar", ("webp",)), 2, num_workers=2)
        print(sum(len(images) for _ in range(3) for (images,) in loader))
    """
    result = run_script(script, cwd=tmp_path, env=seams.importable())
    assert result.stdout == "24\n"
    assert result.stderr.count("apt-get install libwebp-dev") == 1
