"""The report's Jinja template. It has no script, and loads nothing."""

PAGE = """\
{% macro table(part) %}
{% if part.note %}<p class="note">No figures, with {{ part.note }}.</p>{% else %}
<div class="wide"><table>
<tr>{% for heading in headings %}<th>{{ heading }}</th>{% endfor %}</tr>
{% for row in cells(part) %}<tr{% if row[0] == baseline %} class="reference"{% endif %}>
{% for cell in row %}
{% if loop.last and row|length < headings|length %}<td class="note" colspan="{{ headings|length - 2 }}">{{ cell }}</td>
{% else %}<td>{{ cell }}</td>{% endif %}{% endfor %}</tr>
{% endfor %}</table></div>
{% endif %}
{% endmacro %}

{% macro chart(c) %}
<svg viewBox="0 0 {{ c.width + 58 }} {{ c.height + 50 }}" style="max-width: {{ 1.35 * (c.width + 58) }}px"
 role="img" aria-label="{{ c.y }} against {{ c.x }}"><g transform="translate(46 10)">
{% for at, label in c.x_ticks %}<line x1="{{ at }}" x2="{{ at }}" y2="{{ c.height }}"/>
<text x="{{ at }}" y="{{ c.height + 14 }}" text-anchor="middle">{{ label }}</text>{% endfor %}
{% for at, label in c.y_ticks %}<line y1="{{ at }}" y2="{{ at }}" x2="{{ c.width }}"/>
<text x="-5" y="{{ at + 3 }}" text-anchor="end">{{ label }}</text>{% endfor %}
{% for style, points in c.lines.items() %}<polyline class="{{ style }}" points="{{ points }}"/>{% endfor %}
<text x="{{ c.width / 2 }}" y="{{ c.height + 31 }}" text-anchor="middle">{{ c.x }}</text>
<text transform="translate(-35 {{ c.height / 2 }}) rotate(-90)" text-anchor="middle">{{ c.y }}</text>
</g></svg>
{% endmacro -%}

<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Uncertainty report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1000px; margin: auto;
  padding: 16px 20px 60px; overflow-wrap: anywhere }
h2 { margin-top: 2em; border-bottom: 1px solid #d8dde6 } h3 { margin-bottom: .3em }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 3px 10px; text-align: right; white-space: nowrap; border-bottom: 1px solid #e8ebf0 }
th:first-child, td:first-child, td.note { text-align: left } td.note { white-space: normal }
.reference { background: #f1f3f7 } .note, small { color: #5a6475 }
.charts, .mistakes { display: grid; gap: 8px 24px; grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)) }
.mistakes { gap: 24px; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)) }
figure { margin: 0 } img { max-width: 100% } .said { white-space: pre-line }
svg { width: 100% } svg text { font-size: 10px; fill: #5a6475 } svg line { stroke: #e8ebf0 }
polyline { fill: none; stroke-linejoin: round } .own { stroke: #1d5fd1; stroke-width: 1.8 }
.other { stroke: #c2610c; stroke-width: 1.2 } .guide { stroke: #8b94a5; stroke-dasharray: 3 3 }
b.own { color: #1d5fd1 } b.other { color: #c2610c }
summary { cursor: pointer; font-weight: 600; padding: 4px 0 }
</style></head><body>
<h1>Which {{ figures.unit }}s are wrong?</h1>
{% if mistakes|selectattr("heatmap")|list %}<p><b>This page holds copies of your photos</b>, under the wrong answers
at its end.</p>{% endif %}
<p>{% if settings.model %}{{ settings.model }} in {{ settings.dtype }}: {% endif %}{{ headline(figures) }}.
{% for reason, count in figures.left_out.items() %}Left out as {{ reason }}: {{ count }}. {% endfor %}
{% if settings.grid %}{% set replay, start, stop, ratio = settings.grid[0] %}VAUQ has layers {{ start }}:{{ stop }},
mask ratio {{ ratio }}, alpha {{ settings.alpha }} and {{ replay }} replay.{% endif %}
{% if figures.answer_seconds %}Answering took {{ "%.0f"|format(1000 * figures.answer_seconds) }} ms an item.{% endif %}
</p>
{{ table(figures) }}
{% if figures.methods %}<p class="note">{{ legend }}</p>{% endif %}

{% if figures.cut_offs %}{% set found = figures.cut_offs %}<h2>Cut-offs</h2>
<p>Keep the {{ figures.unit }}s whose {{ found.score }} is at most the cut-off, and send the others to a person.</p>
<div class="wide"><table><tr>{% for heading in cut_offs.HEADINGS %}<th>{{ heading }}</th>{% endfor %}</tr>
{% for row in cut_offs.table(found.rows) %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
<p class="note">{{ cut_offs.advice(found.suggested, found.max_error) }}</p>{% endif %}

{% if figures.parts %}<h2>By {{ figures.by }}</h2>
{% for value, part in figures.parts.items() %}<h3>{{ value }} <small>{{ headline(part) }}</small></h3>
{{ table(part) }}{% endfor %}{% endif %}

{% if curves %}<h2>Curves</h2>
<p>Each <b class="own">method</b> beside <b class="other">{{ baseline }}</b>, which is drawn over all the items.
The dashed line is chance, or exact calibration.</p>
{% for name, charts in curves.items() %}
<details{% if loop.first or name in ("risk", "vauq") %} open{% endif %}><summary>{{ name }}</summary>
<div class="charts">{% for one in charts %}{{ chart(one) }}{% endfor %}</div></details>
{% endfor %}{% endif %}

{% if layers %}<h2>Attention by layer</h2>
<p>An image token's mean attention <b class="own">inside</b> the evidence boxes and <b class="other">outside</b> them,
over {{ figures.box_attention["items"] }} items. Choose layers where the first stands well above the second.</p>
{{ chart(layers) }}{% endif %}

{% if mistakes %}<h2>The most confident wrong {{ figures.unit }}s</h2><div class="mistakes">
{% for row in mistakes %}<figure>
{% if row.heatmap %}<img alt="Attention and core over the photo" src="data:image/jpeg;base64,{{ row.heatmap }}">
{% elif row.attention_map %}<p class="note">Its photo has moved or changed. <code>--images</code> says where it is.</p>
{% endif %}<figcaption><div class="said">{{ row.question }}</div>
<div>Answered <b>{{ row.answer }}</b>
{% if row.answers %}&mdash; expected {{ row.answers|join(" or ") }}{% endif %}</div>
<small>{{ row.id }}{% for name in ("risk", "doubt", "vauq", "entropy") if row.scores.get(name) is number %}
&middot; {{ name }} {{ "%.3f"|format(row.scores[name]) }}{% endfor %}</small></figcaption></figure>
{% endfor %}</div>{% endif %}
</body></html>
"""
