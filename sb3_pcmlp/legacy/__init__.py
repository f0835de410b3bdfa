"""
All that is known of the files of earlier releases. Each is converted as it is loaded.

``tests/fixtures/`` holds files of each format, which must never be rewritten.
"""

from sb3_pcmlp.legacy.critic import QCritic
from sb3_pcmlp.legacy.names import install_names
from sb3_pcmlp.legacy.parameters import comparable, prepare, without_whitener
from sb3_pcmlp.legacy.parts import acts_otherwise, former_choices
from sb3_pcmlp.legacy.policies import upgraded_policy
from sb3_pcmlp.legacy.results import result_files, result_record
from sb3_pcmlp.legacy.zips import upgrade_attributes

__all__ = [
    "QCritic",
    "acts_otherwise",
    "comparable",
    "former_choices",
    "install_names",
    "prepare",
    "result_files",
    "result_record",
    "upgrade_attributes",
    "upgraded_policy",
    "without_whitener",
]
