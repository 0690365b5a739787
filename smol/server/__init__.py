"""OpenAI's API over HTTP, and a live page. One thread runs the model, and another speaks to the clients."""
