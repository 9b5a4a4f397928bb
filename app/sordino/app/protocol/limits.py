"""What one caller may ask of the front. docs/limits.md gives them to users."""

from sordino.metering.bound import permits

REQUEST_BYTES = 4 * 1024 * 1024
SMALL_BYTES = permits.SMALL_BYTES
VALUES = 50_000  # in one request, and one more for each token that the context holds
JSON_DEPTH = 64
NUMBER_DIGITS = 100
MESSAGES, TOOLS, INPUTS = 4096, 128, 2048
SCHEMA_BYTES, TOOLS_BYTES = 64 * 1024, 256 * 1024
# Of a caller's regex or grammar. llguidance recurses along rules and groups, on a stack that a few
# thousand overflow.
GRAMMAR_PARTS, GRAMMAR_REPEATS = 1000, 4000
PROMPTS = 64
PROMPT_LOGPROBS = 2**16  # a prompt's tokens, times the logprobs of each
HEADER_BYTES, HEADERS = 16 * 1024, 100
STREAMS_IN_A_CONNECTION = 1024
FLEX_PLACES_A_SLOT, FLEX_PLACE_BYTES = 16, REQUEST_BYTES // 16  # a larger request takes several

SEND_S = 30  # for a client's headers, and again for its body
BLOCKED_READER_S = 30
IDLE_S = 120  # longer than clients keep an idle connection, so they never race its closing
OVERLOADED_RETRY_S = 15
