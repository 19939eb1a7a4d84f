// Keeps a campaign's page up to date, and sends any page's buttons as JSON, which no other site can do.
{
  const REFRESH_MS = 4000;
  const showLogEnds = () => document.querySelectorAll("pre").forEach((log) => (log.scrollTop = log.scrollHeight));

  const refresh = async () => {
    const isBusy = document.hidden || !getSelection().isCollapsed || document.querySelector("button:disabled");
    // While Airflow restarts, the page stays as it is, with the time at which it was made.
    const answer = isBusy ? null : await fetch(location.href).catch(() => null);
    if ([401, 403].includes(answer?.status)) return location.reload();
    if (answer?.ok) {
      const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
      document.querySelector("main").replaceWith(fresh.querySelector("main"));
      showLogEnds();
    }
    if (document.querySelector("main[data-live]")) setTimeout(refresh, REFRESH_MS);
  };

  const refusal = async (answer) => {
    if (!answer) return "Airflow didn't answer.";
    if (answer.status === 401) return "Your login has expired. Reload the page.";
    const detail = (await answer.json().catch(() => null))?.detail ?? answer.statusText;
    return `Refused: ${typeof detail === "string" ? detail : JSON.stringify(detail)}`;
  };

  document.addEventListener("submit", async (event) => {
    const form = event.target;
    if (!form.matches(".action")) return;
    event.preventDefault();
    const { method, url, then } = form.dataset;
    const [button, output] = form.querySelectorAll("button, output");
    const body = JSON.stringify({ ...JSON.parse(form.dataset.body), ...Object.fromEntries(new FormData(form)) });
    [button.disabled, output.value] = [true, "Sending…"];
    const answer = await fetch(url, { method, body, headers: { "Content-Type": "application/json" } }).catch(() => null);
    // A conflict means that this very run has been started already.
    if (answer?.ok || answer?.status === 409) return then ? location.replace(then) : location.reload();
    output.value = await refusal(answer);
    setTimeout(() => (button.disabled = false), REFRESH_MS);
  });

  showLogEnds();
  if (document.querySelector("main[data-live]")) setTimeout(refresh, REFRESH_MS);
}
