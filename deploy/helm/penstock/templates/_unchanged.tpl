{{/*
Helm reads values as YAML 1.1 before the chart sees them: NO and off become false, 1.10 becomes 1.1, and 010 becomes 8.
What was written is lost, so a number or a boolean is accepted only in a field that is meant to hold one.
*/}}

{{- define "penstock.typedFields" -}}
allowed ask_for_usage assume_output audio_input audio_output backup blocked buffer burst cache_write cache_write_long cached capacity
concurrency cost count_status credentials default each gateways image_input image_output input ipv4_prefix ipv6_prefix limited max_body
max_body_memory max_connections max_keys max_requests nodelay output overage proxy_protocol queue quota_mode resets_on
sample send shadow sharded slots status tiers tokens weight workers
{{- end -}}

{{/* A line for each place in `value` that Helm may have changed. `typed`: it is meant to be a number or a boolean. */}}
{{- define "penstock.changed" -}}
{{- if kindIs "map" .value -}}
  {{- $typedFields := regexSplit "\\s+" (include "penstock.typedFields" .) -1 -}}
  {{- $userChoosesKeys := regexMatch "(headers|options|[lL]abels|[aA]nnotations|nodeSelector)$" .path -}}
  {{- range $key, $value := .value -}}
    {{- if regexMatch "^(true|false|-?[0-9]+(\\.[0-9]+)?(e[-+][0-9]+)?)$" $key -}}
      {{- printf "\n  %s: Helm may have changed a key into %s; choose another name" $.path $key -}}
    {{- end -}}
    {{- $typed := or (and (has $key $typedFields) (not $userChoosesKeys)) (regexMatch "\\.(each|tiers)$" $.path) -}}
    {{- include "penstock.changed" (dict "value" $value "path" (printf "%s.%s" $.path $key) "typed" $typed) -}}
  {{- end -}}
{{- else if kindIs "slice" .value -}}
  {{- range $index, $value := .value -}}
    {{- include "penstock.changed" (dict "value" $value "path" (printf "%s[%d]" $.path $index) "typed" $.typed) -}}
  {{- end -}}
{{- else if or (kindIs "bool" .value) (kindIs "float64" .value) -}}
  {{- /* Helm would write a very small number with an exponent. */ -}}
  {{- if or (not .typed) (contains "e-" (toYaml .value)) -}}
    {{- printf "\n  %s: put the value in quotes" .path -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{- define "penstock.refuseChanged" -}}
{{- if and (kindIs "slice" .Values.rules) (contains "\"tokens_by_model\":" (toJson .Values.rules)) -}}
  {{- fail "Helm sorts keys, and the order of tokens_by_model matters; write \"rules: |\", so that the rules are text" -}}
{{- end -}}
{{- $models := keys (dig "prices" "models" dict .Values.config | default dict) -}}
{{- range $broad := $models -}}
  {{- range $narrow := $models -}}
    {{- if and (lt $broad $narrow) (regexMatch (printf "^%s$" (regexQuoteMeta $broad | replace "\\*" ".*")) $narrow) -}}
      {{- fail (printf "Helm sorts keys, so in prices.models %s would hide %s; write patterns that do not overlap" $broad $narrow) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $texts := pick .Values "config" "rules" "image" "secretEnv" "secretFiles" "database" "rulesConfigMap" "podAnnotations" "podLabels" "nodeSelector" -}}
{{- $_ := set $texts "proxy.service" (pick .Values.proxy.service "annotations" "labels") -}}
{{- $_ := set $texts "decisions.service" (pick .Values.decisions.service "annotations" "labels") -}}
{{- $_ := set $texts "serviceMonitor" (pick .Values.serviceMonitor "labels") -}}
{{- $_ := set $texts "persistence" (pick .Values.persistence "storageClass") -}}
{{- $places := "" -}}
{{- range $path, $value := $texts -}}
  {{- $places = print $places (include "penstock.changed" (dict "value" $value "path" $path)) -}}
{{- end -}}
{{- if contains "\n  rules" $places -}}
  {{- $places = print $places "\nOr write \"rules: |\", and the rules arrive exactly as they are written." -}}
{{- end -}}
{{- with $places -}}
  {{- fail (print "Helm reads text such as NO, on or 1.10 as false, true or 1.1, and what was written is lost:" .) -}}
{{- end -}}
{{- end -}}
