"""The names of verl's files and folders."""

from reshard.formats.trainers.folder import step_number

FORMAT = "verl"
TITLE = "verl"
SETTINGS = "fsdp_config.json"
COMPANION = "huggingface/"
# The kinds of file that each rank saves.
MODEL = "model"
OPTIMIZER = "optim"
EXTRA = "extra_state"
# The folders of a step's models. The SFT trainer has one model, and saves it in the step's own folder.
ACTOR = "actor"
CRITIC = "critic"
IN_THE_STEP = ""


def rank_paths(kind: str, world_size: int) -> list[str]:
    return [f"{kind}_world_size_{world_size}_rank_{rank}.pt" for rank in range(world_size)]


def step_folder(step: int) -> str:
    return f"global_step_{step}"


def is_step(name: str) -> bool:
    return name == step_folder(step_number(name) or 0)


def is_in_a_step(url: str) -> bool:
    """Whether the folder above this one is a step's."""
    return is_step(url.rpartition("/")[0].rpartition("/")[2])


def role_of(url: str) -> str:
    """Which of a step's models this folder of rank files holds. One that was copied out of its step is an actor."""
    name = url.rpartition("/")[2]
    if is_step(name):
        return IN_THE_STEP
    if name == CRITIC or is_in_a_step(url):
        return name
    return ACTOR
