"""Refuses objects whose `[i]` looks like an example and is not one."""


def check_indexable(dataset: object) -> None:
    """Fails for a pandas or pyarrow table."""
    kind = type(dataset)
    is_pandas = hasattr(kind, "iloc") and hasattr(kind, "itertuples")
    if is_pandas or hasattr(kind, "itercolumns"):
        names = "table.columns" if is_pandas else "table.column_names"
        raise TypeError(
            f"Indexing a {kind.__name__} gives its columns, not its rows. Pass "
            f"ArrayDataset({{name: table[name] for name in {names}}})."
        )


def check_record(dataset: object, example: object, index: object) -> None:
    """Fails for the None with which a grain dataset marks a record that it has filtered out."""
    if example is None and hasattr(dataset, "to_iter_dataset"):
        raise ValueError(
            f"The record at index {index!r} is None, as a grain dataset gives for one that it has "
            "filtered out. Read it with Pipeline(dataset.to_iter_dataset()).batch(size), or "
            "filter the data before it is indexed."
        )
