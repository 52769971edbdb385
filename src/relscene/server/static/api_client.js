// HTTP requests to the server, with token authentication and retries while its queue is full.
import { getElement, showDialog } from "/viewer/dom.js";

const MAX_ATTEMPTS = 10;
const RETRY_DELAY_MS = 1000;

/** `body` is a Blob, or a value to send as JSON. An error response throws an Error with its `status`. */
export async function sendRequest(path, { query = {}, body, method = body ? "POST" : "GET" } = {}) {
  const isJson = body && !(body instanceof Blob);
  for (let attempt = 1; ; attempt++) {
    const token = sessionStorage.getItem("token");
    const response = await fetch(`${path}?${new URLSearchParams(query)}`, {
      method,
      body: isJson ? JSON.stringify(body) : body,
      headers: {
        ...(token && { Authorization: `Bearer ${token}` }),
        ...(isJson && { "Content-Type": "application/json" }),
      },
    }).catch(() => Promise.reject(new Error("Cannot connect to the server. Check that it is still running.")));
    if (response.ok) return response;
    const { status } = response;
    if (status === 401) await promptForToken(Boolean(token));
    else if (status === 429 && attempt < MAX_ATTEMPTS) await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    else {
      const { detail } = await response.json().catch(() => ({}));
      throw Object.assign(new Error(detail ?? `The request failed with status ${status}.`), { status });
    }
  }
}

export const fetchJson = async (path, options) => (await sendRequest(path, options)).json();

/** Return the request body for saving or exporting `graph` with its image `file`. */
export async function encodeAnnotatedImage(file, graph) {
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    Object.assign(reader, { onload: resolve, onerror: () => reject(reader.error) }).readAsDataURL(file);
  });
  return { name: file.name, photo: reader.result.split(",").pop(), graph };
}

async function promptForToken(wasRejected) {
  const input = getElement("token");
  getElement("login-message").textContent = wasRejected
    ? "That token is wrong. Try again."
    : "Enter the RELSCENE_TOKEN that the server was started with.";
  await showDialog(getElement("login"));
  if (input.validity.valid) sessionStorage.setItem("token", input.value.trim());
  input.value = "";
}
