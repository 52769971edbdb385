"""The normal form of a parsed query, for reports of how it was interpreted."""

from collections import Counter

from relscene.structures.description import Constraint, Description, Entity

_POSITION_PHRASES = {
    "left": "on the left",
    "right": "on the right",
    "top": "at the top",
    "bottom": "at the bottom",
    "center": "in the center",
    "foreground": "in the foreground",
    "background": "in the background",
}


def format_description(description: Description) -> str:
    """Return one clause per constraint and per unrelated entity: "woman wearing dress (red)".

    An entity's modifiers appear at its first mention. Entities of one name are numbered.
    """
    entities = description.entities
    labels = _build_labels(description)
    mentioned: set[int] = set()

    def format_mention(index: int) -> str:
        is_first_mention = index not in mentioned
        mentioned.add(index)
        return _format_entity(entities[index], labels[index]) if is_first_mention else labels[index]

    def format_constraint(constraint: Constraint) -> str:
        terms = [format_mention(constraint.subject)]
        terms += ["not"] * constraint.is_negated + [constraint.predicate or "?"]
        if constraint.object is not None:
            terms.append(format_mention(constraint.object))
        return " ".join(terms)

    related = {index for c in description.constraints for index in (c.subject, c.object)}
    clauses = [format_mention(0)] if entities and 0 not in related else []
    clauses += map(format_constraint, description.constraints)
    clauses += [format_mention(index) for index in range(len(entities)) if index not in mentioned]
    return ", ".join(clauses)


def _build_labels(description: Description) -> list[str]:
    names = [entity.name or "?" for entity in description.entities]
    totals = Counter(names)
    return [
        f"{name}.{names[: index + 1].count(name)}" if totals[name] > 1 else name
        for index, name in enumerate(names)
    ]


def _format_entity(entity: Entity, label: str) -> str:
    modifiers = [
        *filter(None, [entity.size]),
        *entity.attributes,
        *(f"not {attribute}" for attribute in entity.negated_attributes),
        *([_POSITION_PHRASES[entity.position]] if entity.position else []),
    ]
    count = f"{entity.min_count}+ " if entity.min_count > 1 else ""
    suffix = f" ({', '.join(modifiers)})" if modifiers else ""
    return f"{'no ' * entity.is_negated}{count}{label}{suffix}"
