"""A policy in plain words, and as lines for a script."""

import re
from collections.abc import Iterator, Sequence

from overlapse.core.collectives import TUNABLE, format_size, parse_size
from overlapse.plugin.settings import (
    ALGORITHMS,
    DEFAULT,
    NO_LIMIT,
    PROTOCOLS,
    Policy,
    Position,
    Rule,
    Setting,
    everywhere,
)
from overlapse.tuner.knobs import KNOBS

_RULE = re.compile(
    r"(?P<setting>\S+) for "
    r"(?:(?:the last|calls? (?P<first>\d+)(?:-(?P<last>\d+))?) of every (?P<period>\d+) )?"
    r"(?P<collective>\w+)(?: of (?P<low>.+) to (?P<high>.+))?"
)


def changes(policy: Policy, per_step: bool = False) -> list[str]:
    """A sentence or two for each thing that the policy changes.

    `per_step` says that positions count the calls of a whole step, and not of a micro-batch.
    """
    knobs = dict(policy.knobs)
    said = [knob.words(knobs[name]) for name, knob in KNOBS.items() if name in knobs]
    if policy.variables:
        said.append(f"Start NCCL with {_assignments(policy)}.")
    if policy.bucket_bytes:
        said.append(f"Reduce gradients in buckets of {format_size(policy.bucket_bytes)}.")
    for rule, exceptions in _with_exceptions(policy):
        use = f"Use {_setting(rule.setting)} for"
        if len(exceptions) != 1 or not (end := _end(exceptions[0])):
            others = "the other" if exceptions else "all"
            said += [_placed(exception) for exception in exceptions]
            said.append(_placed(rule) if rule.position else f"{use} {others} {_calls(rule)}.")
            continue
        (exception,) = exceptions
        assert exception.position
        count = exception.position.period
        most = f"the {'first' if end == 'last' else 'last'} {count - 1}"
        calls = f"a step's {count}" if per_step else f"every {count}"
        run = "runs" if count == 2 else "run"
        rest = f"Leave the {end} one to NCCL."
        if exception.setting != DEFAULT:
            rest = f"Use {_setting(exception.setting)} for the {end} one."
        said.append(f"{use} {most} of {calls} {_calls(rule)}, which {run} beside compute. {rest}")
    return said


def brief(policy: Policy, sizes: bool = False) -> list[str]:
    """A few short phrases, for a figure or a log. Knobs go by their names."""
    values = [*dict(policy.knobs).items(), *dict(policy.variables).items()]
    phrases = [", ".join(f"{name}={value}" for name, value in values)] * bool(values)
    if policy.bucket_bytes:
        phrases.append(f"buckets of {format_size(policy.bucket_bytes)}")
    if policy.rules and policy.rules == everywhere(policy.rules[0].setting).rules:
        return [*phrases, f"{_short_setting(policy.rules[0].setting)} for every call"]
    for rule, exceptions in _with_exceptions(policy):
        for own in (rule, *(e for e in exceptions if e.setting != DEFAULT)):
            name = own.collective.replace("_", "-") + _sizes(own) * sizes
            calls = f"every {name}"
            if own.position and own.position.period > 1:
                calls = f"{_place(own)} {name}" if _end(own) else f"{name} {_place(own)}"
            elif exceptions:
                calls += f" but {' and '.join(map(_place, exceptions))}"
            phrases.append(f"{_short_setting(own.setting)} for {calls}")
    return list(dict.fromkeys(phrases)) or ["default"]


def in_a_line(policy: Policy) -> str:
    return "; ".join(brief(policy))


def briefs(names: Sequence[str]) -> list[list[str]]:
    """`brief` for policies as tables name them, with sizes where two would look alike without."""
    policies = [policy_named(name) for name in names]
    short = [brief(policy) for policy in policies]
    return [
        brief(p, sizes=short.count(words) > 1) for p, words in zip(policies, short, strict=True)
    ]


def in_words(name: str) -> str:
    """For a table, whose `policy` is a name."""
    return "; ".join(brief(policy_named(name), sizes=True))


def policy_named(name: str) -> Policy:
    """The policy whose `str` is `name`, as far as that says. It is good only for describing."""
    rules: list[Rule] = []
    values, bucket_bytes = dict[str, int](), None
    for part in name.split("; "):
        if part.endswith(" for every call"):
            rules += everywhere(_setting_named(part.partition(" ")[0])).rules
        elif (found := _RULE.fullmatch(part)) and found["collective"] in TUNABLE:
            rules.append(_rule_named(found))
        elif part.startswith("buckets of "):
            bucket_bytes = _about(part.removeprefix("buckets of "))
        else:
            values |= {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", part)}
    variables = {key: values.pop(key) for key in list(values) if key.startswith("NCCL_")}
    return Policy(tuple(rules), knobs=values, variables=variables, bucket_bytes=bucket_bytes)


def tuned_things(policy: Policy) -> str:
    """Which kinds of thing the policy changes."""
    kinds = {
        "PyTorch's schedule of collectives": policy.knobs,
        "NCCL's settings": policy.rules,
        "NCCL's launch-time variables": policy.variables,
        "the size of gradient buckets": policy.bucket_bytes,
    }
    return " and ".join(words for words, changed in kinds.items() if changed)


def script_lines(policy: Policy) -> list[str]:
    """What does the same without overlapse. Only the plugin can apply the rules."""
    knobs = dict(policy.knobs)
    lines = [knob.lines(knobs[name]) for name, knob in KNOBS.items() if name in knobs]
    return "\n".join(
        lines + [f"export {_assignments(policy)}"] * bool(policy.variables)
    ).splitlines()


def _assignments(policy: Policy) -> str:
    return " ".join(f"{name}={value}" for name, value in dict(policy.variables).items())


def _band(rule: Rule) -> tuple[object, ...]:
    return rule.collective, rule.min_bytes, rule.max_bytes, rule.nodes, rule.ranks


def _with_exceptions(policy: Policy) -> Iterator[tuple[Rule, list[Rule]]]:
    """Each rule that changes something, with the positions in its band that come before it."""
    plain = [rule for rule in policy.rules if not rule.position and rule.setting != DEFAULT]
    placed = [rule for rule in policy.rules if rule.position]
    for rule in plain:
        earlier = policy.rules[: policy.rules.index(rule)]
        within = (own for own in placed if _band(own) == _band(rule) and own in earlier)
        yield rule, [own for own in within if own.setting != rule.setting]
    for rule in placed:
        if rule.setting != DEFAULT and _band(rule) not in map(_band, plain):
            yield rule, []


def _setting(setting: Setting) -> str:
    parts = [
        part
        for part in (
            setting.algorithm and f"the {setting.algorithm} algorithm",
            setting.protocol and f"the {setting.protocol} protocol",
            _channels(setting),
        )
        if part
    ]
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _short_setting(setting: Setting) -> str:
    pair = "/".join(filter(None, (setting.algorithm, setting.protocol)))
    return " on ".join(filter(None, (pair, _channels(setting))))


def _channels(setting: Setting) -> str:
    return f"{setting.channels} channel{'s' * (setting.channels > 1)}" if setting.channels else ""


def _sizes(rule: Rule) -> str:
    if (rule.min_bytes, rule.max_bytes) == (0, NO_LIMIT):
        return ""
    low = format_size(rule.min_bytes)
    if rule.max_bytes == NO_LIMIT:
        return f" of {low} or more"
    return f" of {low} to {format_size(rule.max_bytes + 1)}"


def _calls(rule: Rule) -> str:
    return f"{rule.collective.replace('_', '-')}s{_sizes(rule)}"


def _end(rule: Rule) -> str:
    """Whether the rule is for just the "first" or the "last" of several calls."""
    at = rule.position
    if not at or at.first != at.last or at.period == 1:
        return ""
    return {1: "first", at.period: "last"}.get(at.first, "")


def _place(rule: Rule) -> str:
    assert rule.position
    first, last = rule.position.first, rule.position.last
    if end := _end(rule):
        return f"the {end}"
    return f"call {first}" if first == last else f"calls {first} to {last}"


def _placed(rule: Rule) -> str:
    assert rule.position
    period = rule.position.period
    calls = f"{f'{_place(rule)} of every {period}' if period > 1 else 'all'} {_calls(rule)}"
    if rule.setting == DEFAULT:
        return f"Leave {calls} to NCCL."
    return f"Use {_setting(rule.setting)} for {calls}."


def _setting_named(name: str) -> Setting:
    parts = name.split("/")
    return Setting(
        algorithm=next((part for part in parts if part in ALGORITHMS), None),
        protocol=next((part for part in parts if part in PROTOCOLS), None),
        channels=int(parts[-1][:-2]) if re.fullmatch(r"\d+ch", parts[-1]) else None,
    )


def _about(size: str) -> int:
    """A size that may have been rounded for print."""
    number, unit = size.split()
    return round(float(number) * parse_size(f"1{unit}"))


def _rule_named(found: re.Match[str]) -> Rule:
    position = None
    if period := int(found["period"] or 0):
        first = int(found["first"] or period)
        last = int(found["last"] or first)
        position = Position(first=first, last=last, period=period, ends_step=not found["first"])
    low = _about(found["low"]) if found["low"] else 0
    high = NO_LIMIT if found["high"] in (None, "any size") else max(low, _about(found["high"]) - 1)
    setting = _setting_named(found["setting"])
    return Rule(
        collective=found["collective"],
        setting=setting,
        min_bytes=low,
        max_bytes=high,
        position=position,
    )
