"""Env ids that name the module that registers them, as ``gymnasium.make`` takes them: ``my_envs:MyEnv-v0``."""


def split_env_id(env_id: str) -> tuple[list[str], str]:
    """Return the modules to import, and the id in Gymnasium's registry, which is all that RL Zoo takes."""
    module, _, registered_id = env_id.rpartition(":")
    if not module and registered_id.startswith("dmc/"):
        module = "sb3_pcmlp.tasks.dmc"
    return [module] if module else [], registered_id
