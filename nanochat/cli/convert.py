"""`nanochat import`: a published model, or a checkpoint of karpathy/nanochat, as a model folder."""

from nanochat.export.settings import ImportSettings


def main(settings: ImportSettings) -> None:
    from nanochat.export.importer import import_model

    import_model(settings)
