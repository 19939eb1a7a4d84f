// Draws each chart when it comes into view, in the theme's colours.
{
  const config = {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
  };

  const template = () => {
    const style = getComputedStyle(document.body);
    const colour = (name) => style.getPropertyValue(name).trim();
    const axis = {
      gridcolor: colour("--line"),
      linecolor: colour("--line"),
      zeroline: false,
      zerolinecolor: colour("--quiet"),
      automargin: true,
      exponentformat: "none",
      separatethousands: true,
      spikemode: "across",
      spikethickness: 1,
      title: { standoff: 10, font: { size: 12 } },
    };
    return {
      layout: {
        font: { family: style.fontFamily, color: colour("--text"), size: 12 },
        paper_bgcolor: colour("--card"),
        plot_bgcolor: colour("--card"),
        margin: { l: 70, r: 16, t: 16, b: 48 },
        legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", traceorder: "normal" },
        hoverlabel: { namelength: -1 },
        annotationdefaults: { bgcolor: colour("--card") },
        xaxis: axis,
        yaxis: axis,
      },
    };
  };

  const draw = (chart) => {
    const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
    return Plotly.react(chart, data, { ...layout, template: template() }, config);
  };

  const openTrial = ({ points }) => {
    if (points[0].customdata && !document.body.matches(".document")) goTo(points[0].customdata);
  };

  const observer = new IntersectionObserver(
    (entries) => {
      for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
        observer.unobserve(target);
        draw(target).then(() => {
          // On a phone, the latest nights come first.
          if (target.layout.xaxis?.type === "date") target.parentElement.scrollLeft = target.clientWidth;
          target.on("plotly_click", openTrial);
        });
      }
    },
    { rootMargin: "1500px" },
  );
  const charts = [...document.querySelectorAll(".chart")];
  charts.forEach((chart) => observer.observe(chart));
  addEventListener("themechange", () => charts.filter((chart) => chart.data).forEach(draw));
  addEventListener("beforeprint", () => charts.forEach(draw));
}
