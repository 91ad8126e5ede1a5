"""The suites. Each is a module with `main()`, which may return an exit status.

A folder's `main` plans and reports, and its `probes` run in the measured processes. Its
`__init__.py` stays empty, or those processes would import what only `main` needs.
"""

# Each name's module under this package, and its line in the list.
SUITES = {
    "run": ("run.main", "pyshard beside other loaders, and beside an earlier build"),
    "epochs": ("epochs", "the first and later epochs, with seek tables and with cached pixels"),
    "dropin": ("dropin", "the same webdataset pipelines, on webdataset and on pyshard.compat"),
    "ray_data": ("ray_data", "pyshard.ray.read_shards against Ray's own reader"),
    "recipes": ("recipes.main", "people's own transforms, in pyshard and in webdataset"),
    "accuracy": ("accuracy", "a pretrained model's predictions, through PIL and through pyshard"),
    "ranks": ("ranks.main", "cost and coverage on several ranks"),
    "storage": ("storage.main", "an epoch from a cold disk, and over slow HTTP"),
    "scale": ("scale.main", "indexing and opening millions of samples"),
    "curation": ("curation.main", "columns, joins, values and weights, on millions of samples"),
    "shapes": ("shapes.main", "aspect buckets and masks, in pyshard and in webdataset"),
    "media": ("media", "Video and Audio beside other libraries, and the planning of packs"),
    "writing": ("writing", "Writer beside webdataset's, and dataset.write beside cp"),
    "engine": ("engine.main", "scaling with threads, decoding under a held GIL, and memory"),
    "gpu": ("gpu.main", "the tests that need a GPU, delivery to it, and a ResNet-50's wait"),
    "shuffle": ("shuffle", "how well each shuffle mixes data that is stored in class order"),
    "soak": ("soak", "memory, threads and descriptors over many epochs"),
    "weather": (
        "weather.main",
        "ten minutes of ranks on clouds that expire keys, throttle and fail",
    ),
    "chart": ("chart", "draws the chart of a run.json again"),
}
