"""The splits that directory and file names imply: `test_set` names one, `test_tubes` may not."""

from collections import defaultdict
from collections.abc import Collection

from ..paths import get_suffix, infer_split, list_specific_words, parse_split_name
from ..problem_types import ProblemType
from ..records import Problem


def find_named_splits(paths: Collection[str]) -> tuple[dict[str, str | None], dict[str, Problem]]:
    """Infer each path's split from its components and their siblings.

    The outermost component whose siblings name another split decides, so `train_data/test` is a
    test split beside `train_data/val`. Without one, the outermost that names a split decides.

    Args:
        paths: the relative paths of directories and annotation files.

    Returns:
        The split or None by path, and a problem by name for each deciding component that is
        ambiguous.
    """
    siblings = defaultdict[tuple[str, bool], set[str]](set)
    groups_by_path: dict[str, list[tuple[str, tuple[str, bool]]]] = {}
    for path in paths:
        components, groups_by_path[path] = path.split("/"), []
        for depth, name in enumerate(components):
            key = "/".join(components[:depth]), get_suffix(name) in (".json", ".xml", ".csv")
            siblings[key].add(name)
            groups_by_path[path].append((name, key))
    verdicts = {key: _classify_siblings(names) for key, names in siblings.items()}
    splits, problems = dict[str, str | None](), {}
    for path in sorted(paths):
        candidates = [(x, *verdicts[key]) for x, key in groups_by_path[path] if infer_split(x)]
        accepted = [candidate for candidate in candidates if candidate[0] in candidate[1]]
        accepted.sort(key=lambda candidate: len(set(candidate[1].values())) < 2)
        splits[path] = infer_split(accepted[0][0]) if accepted else None
        for name, _, ambiguous_names in accepted[:1] or candidates:
            if name in ambiguous_names and (split := infer_split(name)) != "train":
                message = (
                    f"'{name}' is read as the {split} split. If it is none, rename it."
                    if accepted
                    else f"'{name}' is not read as a split. If it is one, rename it to '{split}'."
                )
                problems[name] = Problem(ProblemType.AMBIGUOUS_SPLIT_NAME, path, message)
    return splits, problems


def _classify_siblings(names: set[str]) -> tuple[dict[str, str], set[str]]:
    """Return the split of each of `names` that is one, and the names that no sibling confirms."""
    words = {name: list_specific_words(name) for name in names}
    subjects = {name: tuple(x for x in words[name] if not parse_split_name(x)) for name in names}
    splits = {name: split for name in names if (split := infer_split(name))}
    splits_by_subject = defaultdict(set)
    for name in names:
        splits_by_subject[subjects[name]].add(splits.get(name))
    other_count = sum(bool(subjects[name]) for name in names - splits.keys())
    # Confirmed are `test_set`, `cars_test` beside `cars` or `cars_val`, and `test_night` beside
    # `train`, unless several siblings are named after subjects.
    ambiguous_names = {
        name
        for name, split in splits.items()
        if subjects[name]
        and splits_by_subject[subjects[name]] == {split}
        and (other_count > 1 or splits_by_subject[()] <= {split, None})
    }
    # As in `train_day` beside only `test_night`.
    is_partition = not other_count and len(set(splits.values())) > 1
    return {
        name: split
        for name, split in splits.items()
        if name not in ambiguous_names
        or is_partition
        or (other_count < 2 and parse_split_name(words[name][-1]))
    }, ambiguous_names
