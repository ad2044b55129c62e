"""A one-line description of each key of `observe.yaml`, for the JSON Schema."""

from buildbeat.config.key_descriptions import KeyDescriptions
from buildbeat.observe.config import (
    BandRule,
    ObserveSettings,
    Probe,
    ProbeCommand,
    ProbeMetadata,
    Severities,
    TriageRule,
)

OBSERVE_KEY_DESCRIPTIONS: KeyDescriptions = {
    ObserveSettings: {
        "providers": "The probes: commands that exit 0 when the observed system is healthy.",
        "kind": "The file's type. Must be workflow, if set.",
        "version": "The file's format version. Must be 1, if set.",
        "name": "The file's name. Must be observe, if set.",
        "repo": "The directory in which probes run and their records are stored. Default: this file's project.",
        "concurrency": "The maximum number of probes that run concurrently.",
        "keepLogs": "The number of passed, failed, unverified and diagnosis logs to keep, each, per probe.",
        "redact": "Regular expressions whose matches are hidden, in addition to those of project.yaml.",
        "bands": "The severities from which a result is logged, diagnosed and drafted as an intent, in that order.",
        "triage": "Optional, with the values in presets/observe.yaml.",
    },
    ProbeCommand: {
        "command": "A program to execute. Set exactly one of command and run.",
        "run": "A shell line. Set exactly one of command and run.",
        "args": "The arguments of command.",
        "env": "Environment variables to add to the few that every command receives.",
        "inheritEnv": "Whether the command receives the whole environment.",
        "timeoutMs": "The timeout in milliseconds. A probe that exceeds it is unverified.",
    },
    Probe: {
        "id": "The name of the probe.",
        "schedule": "manual, an interval such as 5m, a cron expression, or hourly, daily, weekly, monthly or yearly.",
        "evidence": "What the probe observes. Changing it starts new drafts. Default: kind health, subject the id.",
        "severity": "The severity of each result other than passed.",
        "consecutiveFailures": "Results are only logged until this many in a row have not passed.",
        "diagnose": "A command that runs when a result reaches the diagnose band. It also receives the probe's env.",
    },
    ProbeMetadata: {
        "kind": "The kind of observation, such as health.",
        "subject": "The system that is observed.",
    },
    Severities: {
        "failed": "The severity if the probe fails.",
        "unverified": "The severity if the probe's program is missing, times out, is killed by a signal or exits 75.",
    },
    BandRule: {
        "level": "log records the result, diagnose runs the probe's diagnose command, and intent writes a draft.",
        "when": "The minimum severity, such as `severity >= error`.",
    },
    TriageRule: {
        "actions": "The actions of `buildbeat observe triage`.",
        "dismissFeedback": "Must be bands: a dismissed draft is silenced until its severity rises.",
    },
}
