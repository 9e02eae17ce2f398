"""The part of `hooks` that opens a task's call, and names what its body did wrong."""

from starloom.data.arguments.callers import program_draws_from as program_draws_from
from starloom.data.arguments.code import analyse as analyse
from starloom.data.arguments.members import attributes_of_function as attributes_of_function
from starloom.data.arguments.members import members as members
from starloom.data.arguments.misuse import cannot_replace as cannot_replace
from starloom.data.arguments.misuse import changed_array as changed_array
from starloom.data.arguments.misuse import changed_definition as changed_definition
from starloom.data.arguments.misuse import check_change as check_change
from starloom.data.arguments.misuse import check_reducible as check_reducible
from starloom.data.arguments.misuse import is_about_read_only as is_about_read_only
from starloom.data.arguments.misuse import not_reducible as not_reducible
from starloom.data.arguments.misuse import wrote_read_only as wrote_read_only
from starloom.data.arguments.nodes import Node as Node
from starloom.data.arguments.objects import slots_of as slots_of
from starloom.data.arguments.rules import rule_of_namespace as rule_of_namespace
from starloom.data.arguments.rules import rule_of_type as rule_of_type
from starloom.runtime.caller_runs import only_computes as only_computes
