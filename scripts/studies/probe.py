"""A hub backbone with a probe, on CIFAR-10 with few labels, to a small student in int8 ONNX."""

from common import arguments, in_file_order, report, scored, write_list

import kdcache

TEACHER, STUDENT, PRETRAINED = "hf:facebook/dinov2-small", "convnet-16", "timm:resnet18.a1_in1k"
LABELLED, UNLABELLED, AUGMENT = 2000, 6000, "shift-flip"


def main() -> None:
    given = arguments(__doc__, "a folder with train/CLASS/N.png and test/CLASS/N.png")
    work, test, images = given.work, given.data / "test", in_file_order(given.data / "train")
    labelled = write_list(work / "labelled.csv", images[:LABELLED])
    both = write_list(work / "both.csv", images[:LABELLED], images[LABELLED:][:UNLABELLED])
    cache = work / "cache.zarr"
    options = {"head": "probe", "image_size": 98, "views": 4, "augment": AUGMENT, "val": test}
    print(kdcache.build_cache(TEACHER, both, cache, **options)["teacher"]["validation"], flush=True)

    # A small validation set, so that the test split is not scored after every epoch.
    watched = write_list(work / "watched.csv", images[-200:])
    for student, epochs, options in (
        (STUDENT, 37, {}),  # the default for 8,000 images
        (PRETRAINED, 4, {"pretrained": True, "image_size": 64}),
    ):
        name = student.replace(":", "-")
        options |= {"test": test, "val": watched}
        run = scored(work / name, kdcache.distill, cache, student, epochs=epochs, **options)
        report(f"{student}, distilled", [run], "top1", "agreement", "bytes", "latency_ms")
        options |= {"augment": AUGMENT, "epochs": epochs * (LABELLED + UNLABELLED) // LABELLED}
        run = scored(work / f"{name}-alone", kdcache.train, student, labelled, **options)
        report(f"{student}, labels alone at equal steps", [run])
        options = {"quantize": "int8", "val": test, "overwrite": True}
        print(kdcache.export(work / name, "onnx", work / f"{name}.onnx", **options), flush=True)


if __name__ == "__main__":
    main()
