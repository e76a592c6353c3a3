"""The server: OpenAI's API and a chat page, on one shared batch."""
