"""Makes ``trainstream_adamw`` a value of ``--optim``."""

from typing import Any

NAME = "trainstream_adamw"


def add_to(names: Any) -> None:
    """As a real member of the enum, it is known to argparse's choices, ``--help`` and ``to_dict``."""
    if NAME in names._value2member_map_:
        return
    member = str.__new__(names, NAME)
    vars(member).update(_name_=NAME.upper(), _value_=NAME, _sort_order_=len(names), __objclass__=names)
    # Pickled as a plain string, so that training_args.bin loads without this package.
    vars(member)["__reduce_ex__"] = lambda protocol: (str, (NAME,))
    setattr(names, NAME.upper(), member)  # An enum refuses this once the name is in its map.
    names._member_map_[NAME.upper()] = names._value2member_map_[NAME] = member
    names._member_names_.append(NAME.upper())
