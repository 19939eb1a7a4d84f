// Keeps URLs short, Back working inside Airflow's frame, and links to Airflow's own pages out of it.

// Airflow copies the frame's address into its own, and follows its own history but not the frame's.
function goTo(url) {
  if (parent === window || !parent.location.pathname.endsWith(location.pathname)) return location.assign(url);
  parent.history.pushState(parent.history.state, "", parent.location.href);
  location.replace(url);
}

{
  const form = document.querySelector("form[method=get]");
  form?.addEventListener("formdata", ({ formData }) => {
    for (const name of new Set(formData.keys())) {
      if (formData.getAll(name).every((value) => value === "")) formData.delete(name);
    }
  });
  form?.addEventListener("change", ({ target }) => {
    if (target.name === "by") form.elements.baseline.value = "";
    if (target.matches("select")) form.requestSubmit();
  });

  if (parent !== window) {
    document.documentElement.classList.add("framed");
    form?.addEventListener("submit", (event) => {
      event.preventDefault();
      goTo(`${location.pathname}?${new URLSearchParams(new FormData(form))}`);
    });
    // On the document, since a live page replaces its links.
    document.addEventListener("click", (event) => {
      const link = event.target.closest("a[href]");
      if (!link || event.ctrlKey || event.metaKey || link.download || link.pathname.endsWith("/raw")) return;
      if (link.origin !== location.origin) return;
      event.preventDefault();
      if (!link.matches("[data-airflow]")) return goTo(link.href);
      // The frame may not replace the page around it, so this asks Airflow's router.
      parent.history.pushState(null, "", link.href);
      parent.dispatchEvent(new PopStateEvent("popstate"));
    });
  }
}
