"""A one-line description of each key of `notify.yaml`, for the JSON Schema."""

from buildbeat.config.key_descriptions import KeyDescriptions
from buildbeat.notify.config import Channel, NotifySettings

NOTIFY_KEY_DESCRIPTIONS: KeyDescriptions = {
    NotifySettings: {
        "kind": "The file's type. Must be notify.",
        "version": "The file's format version. Must be 1.",
        "channels": "The destinations of notifications.",
    },
    Channel: {
        "id": "The name of the channel in the log.",
        "type": "How a message is sent. apprise requires the notify extra.",
        "urlEnv": "The environment variable that contains the URL. If it is unset, the channel is skipped.",
        "events": "The events that the channel receives. Default: all.",
        "keyword": "For dingtalk: the keyword that the robot requires, added if the text lacks it.",
    },
}
