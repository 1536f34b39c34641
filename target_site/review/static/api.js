// Requests to the review server. URLs are relative to the page's path, which holds the token.

export class RequestError extends Error {
  /** `status` is 0 if the server did not reply. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function sendRequest(path, options) {
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new RequestError("The review server does not reply. Check that `segbridge target review` is running.", 0);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new RequestError(body.detail ?? `The server replied with status ${response.status}.`, response.status);
}

export const getJson = async (path) => (await sendRequest(path)).json();

export const getBytes = async (path) => (await sendRequest(path)).arrayBuffer();

export async function postJson(path, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await sendRequest(path, options)).json();
}
