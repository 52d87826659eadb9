// The requests that the scripts of the Files page share.

export const page = document.getElementById("files");

// Resolves to the answer. An error has the `status`, which is 0 if none came, and the refusal's `code`.
export function call(method, route, query, body, { signal, onProgress } = {}) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    const abort = () => request.abort();
    request.open(method, `/files/do/${route}?${new URLSearchParams(query)}`);
    request.responseType = "json";
    request.setRequestHeader("X-CSRFToken", token());
    request.setRequestHeader("Content-Type", body instanceof Blob ? "application/octet-stream" : "application/json");
    request.upload.onprogress = (event) => onProgress?.(event.loaded);
    request.onloadend = () => {
      signal?.removeEventListener("abort", abort);
      const { status, response } = request;
      if (status === 204 || (response && status < 300)) return resolve(response);
      reject(Object.assign(new Error(explanation(request)), { status, code: response?.code }));
    };
    signal?.addEventListener("abort", abort);
    request.send(body instanceof Blob ? body : JSON.stringify(body));
  });
}

// The cookie changes when the user signs in again in another tab.
export const token = () => document.cookie.match(/(?:^|; )csrftoken=(\w+)/)?.[1] ?? page.dataset.token;

function explanation({ response, responseURL, status }) {
  if (responseURL.includes("/login/")) return "You are signed out. Sign in in another tab, and try again.";
  if (!response) return status ? `The server answered with error ${status}.` : "Fairway does not answer.";
  const text = response.detail ?? Object.values(response).flat().join(" ");
  return text[0].toUpperCase() + text.slice(1) + (text.endsWith(".") ? "" : ".");
}

let refreshes = 0;

// Fetches one element again from the server, so that uploads, ticks and typed text stay.
export async function refresh(id) {
  const thisRefresh = ++refreshes;
  const html = await fetch(location.href).then((answer) => answer.text(), () => "");
  const fresh = new DOMParser().parseFromString(html, "text/html").getElementById(id);
  if (!fresh || thisRefresh !== refreshes) return;
  const putTicksBack = formState.holdTicks();
  document.getElementById(id).replaceWith(fresh);
  putTicksBack();
}
